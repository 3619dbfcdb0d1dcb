"""Compiled code that is kept between runs. Any of it can be deleted at any time."""

import contextlib
import hashlib
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

_MOST_BYTES, _LEAST_SECONDS = 2**31, 0.05


def folder() -> pathlib.Path:
    """$JAXRES_CACHE, or `jaxres` in the user's cache."""
    common = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("JAXRES_CACHE") or os.path.join(common, "jaxres"))


@contextlib.contextmanager
def programs() -> Iterator[None]:
    """Turns on JAX's persistent compilation cache, unless the user has set it up or several hosts take part.

    Hosts compile some programs together, so one that alone finds a program in its cache could stall the others.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    path, before = folder() / "programs", dict(jax.config.values)
    ours = {
        "jax_compilation_cache_dir": str(path),
        "jax_compilation_cache_max_size": _MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _LEAST_SECONDS,
    }
    if before["jax_compilation_cache_dir"] is not None or jax.process_count() > 1 or not _tidied(path):
        yield
        return

    def use(values: dict[str, Any]) -> None:
        for name in ours:
            jax.config.update(name, values[name])
        compilation_cache.reset_cache()

    use(ours)
    try:
        yield
    finally:
        use(before)


def _tidied(path: pathlib.Path) -> bool:
    """Removes what a killed process left half written, and says whether the folder can be used.

    JAX writes an entry in place and then its time of use, and never mends either.
    """
    import filelock

    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path / ".lockfile", timeout=5):
            for entry in path.glob("*-cache"):
                if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                    entry.unlink()
    except OSError:
        return False
    return os.access(path, os.W_OK)


def kept(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave an earlier run, or else gives now. A cache that is damaged or read-only costs only time."""
    path = folder() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    made, draft = make(), path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(made).digest() + made)
        draft.replace(path)
    return made

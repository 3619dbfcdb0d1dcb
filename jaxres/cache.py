"""Compiled code that is kept between runs. Any of it can be deleted at any time."""

import contextlib
import hashlib
import os
import pathlib
import uuid
from collections.abc import Callable

_MOST_BYTES = 2**31


def folder() -> pathlib.Path:
    """$JAXRES_CACHE, or `jaxres` in the user's cache."""
    common = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("JAXRES_CACHE") or os.path.join(common, "jaxres"))


def keep_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set it up or several hosts take part.

    Hosts compile some programs together, so one that alone finds a program in its cache could stall the others.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        with contextlib.suppress(OSError):
            path = folder() / "programs"
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(path, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(path))
                jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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

"""Compiled code on disk."""

import os
import subprocess
import sys

from jaxres import cache


def test_the_cache_keeps_what_is_whole_and_never_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRES_CACHE", str(tmp_path))
    assert [cache.kept("a/b", lambda: b"first"), cache.kept("a/b", lambda: b"second")] == [b"first"] * 2
    (tmp_path / "a/b").write_bytes((tmp_path / "a/b").read_bytes()[:-1])
    assert cache.kept("a/b", lambda: b"third") == b"third"
    assert cache.kept("a/b/under a file", lambda: b"fourth") == b"fourth"


def test_a_second_process_compiles_nothing_and_mends_a_torn_entry(base, photos, tmp_path):
    script = (
        "import sys, jax, jaxres.cache; jaxres.cache._LEAST_SECONDS = 0; "
        "jaxres.evaluate(*sys.argv[1:], classes=['blue', 'green', 'red', 'other']); "
        "assert jax.config.jax_compilation_cache_dir is None"
    )
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS")}

    def run():
        command = [sys.executable, "-W", "error::UserWarning", "-c", script, base, photos / "val"]
        subprocess.run(command, env=environment | {"JAXRES_CACHE": str(tmp_path)}, check=True)
        return {
            path: path.stat().st_mtime_ns
            for path in tmp_path.glob("*/*")
            if not path.name.endswith(("atime", "lockfile"))
        }

    first = run()
    assert any(path.name.endswith("-cache") for path in first)
    (tmp_path / "programs/torn-cache").write_bytes(b"half")
    assert run() == first

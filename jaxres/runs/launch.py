"""What every command that trains sets up first."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from jaxres import backends, cache, console, files, process, settings
from jaxres.recipes.options import RunOptions
from jaxres.runs import hosts


@contextlib.contextmanager
def running(options: RunOptions, quiet: bool) -> Iterator[None]:
    """Sets up the devices, the hosts and the notices."""
    if (
        options.gpu_fraction
    ):  # JAX reads it once, before its first computation, and refuses both names at once.
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(options.gpu_fraction)
    process.refuse_fork()
    hosts.join(options)
    quiet = quiet or not hosts.is_first()
    with (
        process.guarded(),
        console.quiet(quiet),
        hosts.explaining_failures(),
        cache.programs(),
        backends.reusing_memory(),
    ):
        yield


def out_folder(out: files.Location | None) -> files.Path:
    """The folder that was named, or a temporary one."""
    out = hosts.on_first(lambda: tempfile.mkdtemp(prefix="jaxres-run-")) if out is None else out
    return files.locate(settings.check(settings.PathText, out, "out"))

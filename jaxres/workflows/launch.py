"""What every command that trains sets up first."""

import contextlib
import tempfile
from collections.abc import Iterator

from jaxres import backends, cache, console, files, settings
from jaxres.training import devices, hosts
from jaxres.workflows.options import Options


@contextlib.contextmanager
def running(chosen: Options, quiet: bool) -> Iterator[None]:
    """Sets up the devices, the hosts and the notices."""
    if chosen.running.gpu_fraction:
        devices.limit_gpu_memory(chosen.running.gpu_fraction)
    hosts.join(chosen.cluster)
    with (
        console.quiet(quiet or not hosts.is_first()),
        hosts.explaining_failures(),
        cache.programs(),
        backends.reusing_memory(),
    ):
        yield


def out_folder(out: files.Location | None) -> files.Path:
    """The folder that was named, or a temporary one."""
    out = hosts.on_first(lambda: tempfile.mkdtemp(prefix="jaxres-run-")) if out is None else out
    return files.locate(settings.check(settings.PathText, out, "out"))

"""numpy's `.npz`: a zip file of `.npy` arrays."""

import math
import warnings
import zipfile
from typing import IO, Any

import numpy as np

from jaxres import files
from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError
from jaxres.formats.common import streams
from jaxres.formats.common.reading import Probe, TensorFile


def recognises(probe: Probe) -> bool:
    """A zip file of nothing but arrays."""
    return bool(probe.members) and all(name.endswith((".npy", "/")) for name in probe.members)


def read(path: files.Path) -> TensorFile:
    """Lists the arrays of numbers. Text is left out, and so are objects, which would have to be unpickled."""
    with streams.parsing(path, "npz"):
        archive = streams.open_zip(path)
        found = {name: _entry(path, archive, name) for name in archive.namelist() if name.endswith(".npy")}
    entries = {name.removesuffix(".npy"): entry for name, entry in found.items() if entry}
    if not entries:
        raise JaxresError(
            f"{path} holds only text or pickled objects. Save each tensor as an array of its own, "
            "with numpy.savez(path, **tensors)."
        )
    # The format has no axis order, but PyTorch's names come with PyTorch's.
    return TensorFile("npz", entries, outputs_first=any(name.endswith(".weight") for name in entries))


def _entry(path: files.Path, archive: zipfile.ZipFile, name: str) -> Entry | None:
    with streams.open_member(archive, name) as member:
        shape, fortran, stored = _header(member)
        start = member.tell()
    if stored == np.dtype("V2"):  # numpy cannot name bfloat16 in a file.
        stored = dtype_of("bfloat16")
    elif stored.kind not in "biufc":
        return None
    size = math.prod(streams.sizes(shape)) * stored.itemsize
    if start + size != archive.getinfo(name).file_size:
        raise ValueError(f"the bytes of {name} do not fit its shape")
    dtype = stored if stored.isnative else stored.newbyteorder("=")

    def read() -> np.ndarray:
        with streams.parsing(path, "npz"), streams.open_member(archive, name) as member:
            member.read(start)
            values = streams.take(member, size).view(stored)
            return values.reshape(shape, order="F" if fortran else "C").astype(dtype, copy=False)

    return Entry(shape, dtype, read)


def _header(member: IO[bytes]) -> Any:
    old = np.lib.format.read_magic(member) == (1, 0)
    with warnings.catch_warnings(action="ignore"):  # numpy remarks on every header that Python 2 wrote.
        return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)

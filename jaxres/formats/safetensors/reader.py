"""The safetensors format."""

import functools

import safetensors

from jaxres import files
from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError
from jaxres.formats.common import shards, streams
from jaxres.formats.common.reading import Probe, TensorFile

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_SUFFIX = ".safetensors"

entry_points = functools.partial(shards.indexes, suffix=_SUFFIX)
companions = functools.partial(shards.listed, suffix=_SUFFIX)


def recognises(probe: Probe) -> bool:
    """An 8-byte length, then a JSON object; or the index of several such files."""
    return probe.start[4:9] == b"\0\0\0\0{" or shards.is_index(probe, _SUFFIX)


def read(path: files.Path) -> TensorFile:
    """Maps the file, or each shard; a tensor is copied out when it is read."""
    return shards.read(path, _SUFFIX, _read_file)


def _read_file(path: files.Path) -> TensorFile:
    with streams.parsing(path, "safetensors"):
        file = safetensors.safe_open(str(path), framework="numpy")
    entries = {}
    for name in file.keys():  # noqa: SIM118 (not a mapping)
        view = file.get_slice(name)
        code = view.get_dtype()
        kind = code.rstrip("0123456789")
        if code != "BOOL" and (kind not in _KINDS or code == "F4"):
            raise JaxresError(f"{name} in {path} is quantised ({code}). Use a 16- or 32-bit checkpoint.")
        dtype = dtype_of(bool if code == "BOOL" else _KINDS[kind] + code[len(kind) :])
        get = streams.parsing(path, "safetensors")(functools.partial(file.get_tensor, name))
        entries[name] = Entry(tuple(view.get_shape()), dtype, get)
    metadata = file.metadata() or {}
    return TensorFile(
        "safetensors",
        entries,
        outputs_first=metadata.get("format") not in ("flax", "jax", "tf", "mlx"),
        graph=metadata if "jaxres_graph" in metadata else None,
    )

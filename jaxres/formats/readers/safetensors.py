"""The safetensors format."""

import functools

import jax.numpy as jnp
import safetensors

from jaxres import files
from jaxres.errors import JaxresError, brief
from jaxres.formats.probe import Probe
from jaxres.formats.tensor_file import TensorFile
from jaxres.surgery.tensors import Entry

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def recognises(probe: Probe) -> bool:
    """An 8-byte length, then a JSON object."""
    return probe.start[4:9] == b"\0\0\0\0{"


def read(path: files.Path) -> TensorFile:
    """Maps the file; a tensor is copied out when it is read."""
    try:
        file = safetensors.safe_open(str(path), framework="numpy")
    except safetensors.SafetensorError as error:
        raise JaxresError(
            f"{path} is an incomplete or damaged safetensors file ({brief(error)}). Download it again."
        ) from error
    entries = {}
    for name in file.keys():  # noqa: SIM118 (not a mapping)
        view = file.get_slice(name)
        code = view.get_dtype()
        kind = code.rstrip("0123456789")
        if code != "BOOL" and kind not in _KINDS:
            raise JaxresError(f"{name} in {path} is quantised ({code}). Use a 16- or 32-bit checkpoint.")
        dtype = jnp.dtype(bool if code == "BOOL" else _KINDS[kind] + code[len(kind) :])
        entries[name] = Entry(tuple(view.get_shape()), dtype, functools.partial(file.get_tensor, name))
    written_by = (file.metadata() or {}).get("format")
    return TensorFile("safetensors", entries, outputs_first=written_by not in ("flax", "jax", "tf", "mlx"))

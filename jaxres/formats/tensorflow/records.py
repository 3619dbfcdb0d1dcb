"""What both versions of TensorFlow's checkpoints share: messages, types, and tensors stored in slices."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxres.entry import dtype_of
from jaxres.errors import JaxresError, brief
from jaxres.formats.common import protos
from jaxres.formats.tensorflow.table import DamagedError

Shape = tuple[int, ...]
Extents = tuple[tuple[int, int], ...]
"""A slice's start and length on each axis. The length -1 is the whole axis."""

# The fields of `Values`: each one's number and type, and our dtype for each DataType that it holds.
# Packed floats are declared as bytes, which numpy takes without a loop. Quantised types read as their integers.
# Strings, handles and variants are not here: they are bookkeeping, never weights.
_PLAIN_INTS = {3: "int32", 4: "uint8", 5: "int16", 6: "int8", 17: "uint16"}
_QUANTISED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
_VALUES = {
    "floats": (5, "bytes", {1: "float32"}),
    "doubles": (6, "bytes", {2: "float64"}),
    "ints": (7, "packed int32", _PLAIN_INTS | _QUANTISED),
    "complex_floats": (9, "bytes", {8: "complex64"}),
    "longs": (10, "packed int64", {9: "int64"}),
    "bools": (11, "packed bool", {10: "bool"}),
    "complex_doubles": (12, "bytes", {18: "complex128"}),
    "halves": (13, "packed int32", {14: "bfloat16", 19: "float16"}),
    "unsigned_ints": (16, "packed uint32", {22: "uint32"}),
    "unsigned_longs": (17, "packed uint64", {23: "uint64"}),
}
TYPES = {code: (dtype, field) for field, (_, _, held) in _VALUES.items() for code, dtype in held.items()}
"""By DataType, our dtype and the field that holds its values."""
NOT_NUMBERS = (7, 20, 21)
VALUE_FIELDS: dict[str, protos.Field] = {
    field: (number, kind) for field, (number, kind, _) in _VALUES.items()
}

_MESSAGES: dict[str, dict[str, protos.Field]] = {
    "Axis": {"size": (1, "int64")},
    "Shape": {"axes": (2, "repeated Axis")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64", -1)},
    "Slice": {"extents": (1, "repeated Extent")},
    "State": {"model_checkpoint_path": (1, "string")},
    # V1.
    "Record": {"contents": (1, "Contents"), "piece": (2, "Piece")},
    "Contents": {"tensors": (1, "repeated Listing")},
    "Listing": {
        "name": (1, "bytes"),
        "shape": (2, "Shape"),
        "type": (3, "int32"),
        "slices": (4, "repeated Slice"),
    },
    "Piece": {"values": (3, "Values")},
    "Values": VALUE_FIELDS,
    # V2.
    "Header": {"shards": (1, "int32"), "big_endian": (2, "bool")},
    "Location": {
        "type": (1, "int32"),
        "shape": (2, "Shape"),
        "shard": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "checksum": (6, "fixed32"),
        "slices": (7, "repeated Slice"),
    },
}


@functools.cache
def messages() -> dict[str, Any]:
    """The message classes by name."""
    return protos.build(_MESSAGES)


def parse(kind: str, data: bytes | memoryview) -> Any:
    """Parses one message."""
    from google.protobuf.message import DecodeError

    try:
        return messages()[kind].FromString(data)
    except DecodeError as error:
        raise DamagedError("a record cannot be parsed") from error


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Reports what goes wrong while a file is read as the user's to fix."""
    try:
        yield
    except DamagedError as error:
        raise JaxresError(
            f"{path} is an incomplete or damaged TensorFlow checkpoint: {error}. Download it again."
        ) from error
    except OSError as error:
        raise JaxresError(f"Cannot read {path}: {error.strerror or brief(error)}. Check the path.") from error


def text(name: bytes) -> str:
    """A tensor's name."""
    return name.decode(errors="backslashreplace")


def describe(name: bytes, message: Any, path: str) -> tuple[Shape, np.dtype]:
    """The shape and dtype that a `Listing` or a `Location` states."""
    if message.type not in TYPES:
        raise JaxresError(
            f"{text(name)} in {path} has TensorFlow's type {message.type}, which jaxres does not read. "
            "Use a 16- or 32-bit checkpoint."
        )
    shape = tuple(axis.size for axis in message.shape.axes)
    if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**56:
        raise DamagedError(f"{text(name)} has an impossible shape")
    return shape, dtype_of(TYPES[message.type][0])


def slices(message: Any) -> list[Extents]:
    """The slices that a `Listing` or a `Location` states."""
    return [tuple((extent.start, extent.length) for extent in part.extents) for part in message.slices]


def slice_key(name: bytes, extents: Extents) -> bytes:
    """The key of a slice's record, in an encoding that sorts as its parts do."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)] if extents else [0])
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_signed(n) for extent in extents for n in extent)


def _signed(number: int) -> bytes:
    """Big-endian, with one leading bit flipped for each of its bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")


def join(
    name: bytes, shape: Shape, parts: Sequence[Extents], read: Callable[[Extents, Shape], np.ndarray]
) -> np.ndarray:
    """A tensor from its slices. `read` gets a slice and its shape; nothing is allocated until all are read."""
    problem = DamagedError(f"the slices of {text(name)} do not make up the whole")
    if not parts or len(set(parts)) < len(parts) or any(len(part) != len(shape) for part in parts):
        raise problem
    pieces = []
    for part in parts:
        spans = [(0, n) if size == -1 else (at, at + size) for (at, size), n in zip(part, shape, strict=True)]
        if not all(0 <= start <= stop <= n for (start, stop), n in zip(spans, shape, strict=True)):
            raise problem
        values = read(part, tuple(stop - start for start, stop in spans))
        pieces.append((tuple(slice(*span) for span in spans), values))
    if sum(values.size for _, values in pieces) != math.prod(shape):
        raise problem
    if len(pieces) == 1:
        return pieces[0][1].reshape(shape)
    whole, filled = np.empty(shape, pieces[0][1].dtype), np.zeros(shape, bool)
    for where, values in pieces:
        whole[where], filled[where] = values, True
    if not filled.all():
        raise problem
    return whole

"""Caffe's .caffemodel, .prototxt and .binaryproto."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from jaxres import files
from jaxres.entry import Entry
from jaxres.errors import JaxresError, some
from jaxres.formats.caffe import parser, schema
from jaxres.formats.common import protos
from jaxres.formats.common.reading import Probe, TensorFile, what_it_is

# Blobs have only a place in their layer. A batch norm's are not yet divided by the third.
_BLOB_NAMES = {
    **dict.fromkeys(("convolution", "innerproduct", "scale"), ("weight", "bias")),
    "batchnorm": ("mean_sum", "var_sum", "count"),
}
_OLD_SIZES = ("num", "channels", "height", "width")
_MOST_AXES = 32


@dataclasses.dataclass(frozen=True)
class Weights:
    """A caffemodel.

    Attributes:
        blobs: by layer name, the names of its tensors.
        prototxt: the definition, if the user named the checkpoint by it.
    """

    net: parser.Net
    blobs: dict[str, list[str]]
    prototxt: files.Path | None


def recognises(probe: Probe) -> bool:
    """None of the three has a signature, so their first fields decide."""
    return _is_caffemodel(probe.start) or is_blob(probe.start) or _is_prototxt(probe.start)


def entry_points(path: files.Path) -> list[files.Path]:
    """A folder's caffemodels, which its definitions and mean images only accompany."""
    if not path.is_dir():
        return []
    accompanied = beside(path, ".prototxt") or beside(path, ".binaryproto")
    return _caffemodels(path) if accompanied else beside(path, ".caffemodel")


def companions(path: files.Path) -> list[files.Path]:
    """Definitions and mean images, and the weights of a definition."""
    weights = [_weights_of(path)] if _is_prototxt(Probe.of(path).start) else []
    return [*weights, *beside(path.parent, ".prototxt"), *beside(path.parent, ".binaryproto")]


def read(path: files.Path) -> TensorFile:
    """Names each blob `LAYER/ROLE`. The one blob of a .binaryproto is `mean`."""
    start = Probe.of(path).start
    if is_blob(start):
        return TensorFile("caffe", {"mean": read_blob(path)}, outputs_first=True)
    prototxt = None if _is_caffemodel(start) else path
    weights = Probe.of(_weights_of(path) if prototxt else path)
    if not _is_caffemodel(weights.start):
        raise JaxresError(f"{weights.path} {what_it_is(weights)}")
    net = parser.read_caffemodel(weights.path)
    entries: dict[str, Entry] = {}
    blobs: dict[str, list[str]] = {}
    for layer in net.layers:
        roles = _BLOB_NAMES.get(layer.kind, ())
        for blob in layer.message.blobs:
            names = blobs.setdefault(layer.name, [])
            names.append(f"{layer.name}/{roles[len(names)] if len(names) < len(roles) else len(names)}")
            rank = 1 if len(names) > 1 else {"innerproduct": 2, "batchnorm": 1, "scale": 1}.get(layer.kind, 4)
            entries[names[-1]] = _entry(blob, f"{names[-1]} in {net.path}", rank)
    if not entries:
        raise JaxresError(f"{net.path} is a Caffe network without weights, or incomplete. Download it again.")
    return TensorFile("caffe", entries, outputs_first=True, graph=Weights(net, blobs, prototxt))


def beside(folder: files.Path, suffix: str) -> list[files.Path]:
    """The folder's files of one kind."""
    return [child for child in files.children(folder) if child.suffix == suffix and not child.is_dir()]


def is_blob(start: bytes) -> bool:
    """Whether a file starts as a .binaryproto: with its old four sizes, or straight with its values."""
    fields = protos.leading_fields(start)
    numbers = [number for number, _, _ in fields]
    if numbers[:4] == [1, 2, 3, 4] and all(isinstance(value, int) for _, value, _ in fields[:4]):
        return numbers[4:5] in ([5], [7], [8])
    if numbers[:2] in ([7, 5], [7, 8]):
        return True
    # 0x2a is also "*", so text is told apart by a length that no run of floats has.
    length = fields[0][2] if numbers[:1] == [5] else 0
    return length > 0 and length % 4 == 0 and (numbers[1:] == [7] or length >= len(start) - 4 > 127)


def read_blob(path: files.Path) -> Entry:
    """The tensor of a .binaryproto."""
    return _entry(parser.parse_binary(path, "Blob"), str(path), rank=4)


def _is_caffemodel(start: bytes) -> bool:
    def is_name(value: int | bytes) -> bool:
        return isinstance(value, bytes) and value.decode(errors="replace").isprintable()

    for number, value, _ in protos.leading_fields(start):
        if number in (2, 100) and isinstance(value, bytes):
            first = protos.leading_fields(value)[:1]
            if number == 2 and first and first[0][0] == 1 and isinstance(first[0][1], bytes):
                first = protos.leading_fields(first[0][1])[:1]  # The first format nests each layer.
            return bool(first) and first[0][0] <= 4 and is_name(first[0][1])
        if not (is_name(value) if number in (1, 3) else 4 <= number <= 8):
            return False
    return False


def _is_prototxt(start: bytes) -> bool:
    text = re.sub(rb"#.*", b"", start.removeprefix(b"\xef\xbb\xbf")).lstrip()
    opens = re.match(rb"(name|input\w*|layers?|force_backward|state)\s*[:{]", text)
    return bool(opens and re.search(rb"\blayers?\s*:?\s*\{", text))


def _caffemodels(folder: files.Path) -> list[files.Path]:
    """By their suffix, which also finds a damaged one; failing that, by their content."""
    return beside(folder, ".caffemodel") or [
        child for child in files.children(folder) if _is_caffemodel(Probe.of(child).start)
    ]


def _weights_of(prototxt: files.Path) -> files.Path:
    found = _caffemodels(prototxt.parent)
    found = [path for path in found if path.stem == prototxt.stem] or found
    if len(found) == 1:
        return found[0]
    problem = f"several lie beside it ({some([p.name for p in found])})" if found else "none lies beside it"
    raise JaxresError(
        f"{prototxt} is a Caffe definition without weights. Those are in a .caffemodel, and {problem}. "
        f"Name the .caffemodel, and add --prototxt {prototxt}."
    )


def _entry(blob: Any, label: str, rank: int) -> Entry:
    """Old files pad every shape to four axes with leading ones. Those beyond `rank` are dropped."""
    shape = tuple(blob.shape.dim)
    if any(map(blob.HasField, _OLD_SIZES)):
        shape = tuple(getattr(blob, name) for name in _OLD_SIZES)
        shape = shape[-rank:] if set(shape[:-rank]) == {1} else shape
    field, dtype = ("double_data", np.dtype("<f8")) if blob.double_data else ("data", np.dtype("<f4"))

    def values() -> np.ndarray:
        if packed := bytearray().join(getattr(blob, field)):
            return np.frombuffer(packed, dtype, len(packed) // dtype.itemsize)
        unpacked = schema.classes()["UnpackedBlob"].FromString(blob.SerializeToString())
        return np.array(unpacked.data or unpacked.double_data, dtype)

    count = sum(map(len, getattr(blob, field))) / dtype.itemsize or values().size
    if len(shape) > _MOST_AXES or min(shape, default=1) < 1 or math.prod(shape) != count:
        raise JaxresError(
            f"{label} has {count:,.0f} values for the shape {shape[:8]}, so the file is incomplete or damaged. "
            "Download it again."
        )
    return Entry(shape, dtype, lambda: values().reshape(shape))

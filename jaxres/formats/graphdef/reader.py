"""A binary GraphDef: its nodes as plain data, and its constants."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxres import files
from jaxres.entry import Entry, dtype_of
from jaxres.errors import JaxresError, some
from jaxres.formats.common import protos, streams
from jaxres.formats.common.reading import Probe, TensorFile
from jaxres.formats.onnx.reader import MOST_PARTS, Operator
from jaxres.formats.tensorflow import records

_KIND = "TensorFlow graph"
_RESOURCE = 20
_LARGEST = 2**31
_FILLING = 1 << 21
_MESSAGES: dict[str, dict[str, protos.Field]] = {
    "Graph": {"nodes": (1, "repeated Node")},
    "Node": {
        "name": (1, "bytes"),
        "kind": (2, "bytes"),
        "inputs": (3, "repeated bytes"),
        "attributes": (5, "repeated Attribute"),
    },
    "Attribute": {"key": (1, "bytes"), "value": (2, "Value")},
    "Value": {
        "list": (1, "List"),
        "text": (2, "bytes"),
        "int": (3, "int64"),
        "float": (4, "float"),
        "bool": (5, "bool"),
        "type": (6, "int32"),
        "shape": (7, "Shape"),
        "tensor": (8, "Tensor"),
    },
    "List": {"ints": (3, "packed int64")},
    "Axis": {"size": (1, "int64")},
    "Shape": {"axes": (2, "repeated Axis")},
    "Tensor": {"type": (1, "int32"), "shape": (2, "Shape"), "content": (4, "bytes"), **records.VALUE_FIELDS}
    | {"floats": (5, "packed float"), "doubles": (6, "packed double")},  # Some writers do not pack them.
}


@dataclasses.dataclass(frozen=True)
class GraphDef:
    """The nodes, in no order, with TensorFlow's kinds and spelling of inputs; and each numeric Const's value."""

    nodes: list[Operator]
    constants: Mapping[str, Entry]


def recognises(probe: Probe) -> bool:
    """There is no signature, but the first field is a node, which starts with its name and its operator."""
    match protos.leading_fields(probe.start)[:1]:
        case [(1, bytes(node), _)]:
            match protos.leading_fields(node)[:2]:
                case [(1, bytes(name), _), (2, bytes(kind), _)]:
                    return bool(re.fullmatch(rb"[ -~]+", name) and re.fullmatch(rb"_?[A-Z]\w+", kind))
    return False


def read(path: files.Path) -> TensorFile:
    """The tensors are the constants that could be weights: arrays, other than lists of sizes."""
    with streams.parsing(path, _KIND):
        graph = _parse(path)
    arrays = {name: entry for name, entry in graph.constants.items() if entry.shape and all(entry.shape)}
    entries = {name: entry for name, entry in arrays.items() if entry.dtype not in (np.int32, np.int64)}
    if not any(len(entry.shape) > 1 for entry in entries.values()):
        found = variables(graph.nodes)
        raise JaxresError(
            f"{path} is a {_KIND} that is {not_frozen(found)}."
            if found
            else f"{path} is a {_KIND} without any weights. Give the frozen graph of a network."
        )
    return TensorFile("graphdef", entries, outputs_first=False, graph=graph)


def variables(nodes: list[Operator]) -> list[str]:
    """The nodes whose values are kept in a checkpoint."""
    kinds = ("Variable", "VariableV2", "VarHandleOp")
    return [node.name for node in nodes if node.kind in kinds or node.attributes.get("dtype") == _RESOURCE]


def not_frozen(names: list[str]) -> str:
    """What is wrong with a graph that has these variables, and the fix."""
    return (
        f"not frozen: it lacks the values of {some(names, 3)}. Give the checkpoint that holds them, or freeze "
        "the graph with convert_variables_to_constants"
    )


@functools.cache
def _messages() -> dict[str, Any]:
    return protos.build(_MESSAGES)


def _parse(path: files.Path) -> GraphDef:
    length = path.stat().length
    if length >= _LARGEST:
        raise ValueError("it is larger than 2 GB")
    message = _messages()["Graph"].FromString(path.read_bytes())
    if len(message.nodes) > MOST_PARTS:
        raise JaxresError(f"{path} has over {MOST_PARTS:,} operators. Check that it is a network.")
    nodes, constants, room = [], {}, 2 * length + _FILLING
    for node in message.nodes:
        name, kind = records.text(node.name), records.text(node.kind)
        values = {records.text(pair.key): pair.value for pair in node.attributes}
        if kind == "Const" and (tensor := values["value"].tensor).type in records.TYPES:
            constants[name] = entry = _entry(tensor, path)
            room -= math.prod(entry.shape) * entry.dtype.itemsize
        attributes = {key: _plain(value) for key, value in values.items()}
        nodes.append(Operator(name, kind, tuple(map(records.text, node.inputs)), (name,), attributes))
    if room < 0 and not variables(nodes):  # A graph for training has zeros as large as its variables.
        raise JaxresError(
            f"The constants of {path} claim far more values than it holds. Check that it is a network."
        )
    if room < 0:
        raise JaxresError(f"{path} is a {_KIND} that is {not_frozen(variables(nodes))}.")
    return GraphDef(nodes, constants)


def _entry(tensor: Any, path: files.Path) -> Entry:
    """Values are raw bytes, or a list whose last one stands for the rest."""
    name, field = records.TYPES[tensor.type]
    shape, dtype = streams.sizes([axis.size for axis in tensor.shape.axes]), dtype_of(name)
    count, stored = math.prod(shape), len(tensor.content)
    if stored not in (0, count * dtype.itemsize) or (not stored and len(getattr(tensor, field)) > count):
        raise ValueError("a constant's values do not fit its shape")

    @streams.parsing(path, _KIND)
    def read() -> np.ndarray:
        if stored:
            return np.frombuffer(tensor.content, dtype).reshape(shape)
        listed = getattr(tensor, field) or [0]
        # Half precision is stored as the integer with the same bits.
        values = np.array(listed).astype(np.uint16 if field == "halves" else dtype).view(dtype)[:count]
        return np.concatenate([values, values[-1:].repeat(count - len(values))]).reshape(shape)

    return Entry(shape, dtype, read)


def _plain(value: Any) -> Any:
    """A number, text, a list of integers or a shape, in which a free size is None; None for the rest."""
    if value.HasField("shape"):
        return [axis.size if axis.size > 0 else None for axis in value.shape.axes]
    if value.HasField("list"):
        return list(value.list.ints)
    if value.HasField("text"):
        return records.text(value.text)
    return next(
        (getattr(value, field) for field in ("int", "float", "bool", "type") if value.HasField(field)), None
    )

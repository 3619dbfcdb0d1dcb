"""Translating an exported program: its JSON becomes a list of operators, which `rules` knows."""

import dataclasses
import json
from typing import Any

from jaxres.errors import JaxresError, brief
from jaxres.formats.common.composer import MALFORMED, require
from jaxres.formats.common.network import Network
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.onnx import translator as onnx
from jaxres.formats.onnx.reader import MOST_PARTS, Input, Operator, Program
from jaxres.formats.pt2 import rules, schema
from jaxres.settings import Hints

_OPSET = 21
_CHOICES = ("aten.argmax", "aten.topk")
_CONTEXTS = (".wrap_with_set_grad_enabled", ".wrap_with_autocast")
_NUMBERS = ("sym_int_values", "sym_float_values", "sym_bool_values")


def translate(file: TensorFile, hints: Hints) -> Network:
    """The network that computes the program's first output, without a last softmax or sigmoid."""
    try:
        program = _program(file, json.loads(file.graph)["graph_module"])
    except (*MALFORMED, RecursionError) as error:
        raise JaxresError(f"its graph is malformed ({type(error).__name__}: {brief(error)})") from error
    return onnx.build(file, program, rules.RULES, hints)


def _program(file: TensorFile, module: Any) -> Program:
    graph, stored = module["graph"], schema.stored_names(module["signature"])
    # The module's names and the graph's own may be the same, so the latter get a mark.
    scope, listing = _Scope(graph, {name: str(ours) for name, ours in stored.items()}, "%"), _Listing()
    listing.add(scope)
    inputs = []
    for name in _tensors(graph["inputs"]):
        if name not in stored:
            given = scope.described(name)
            inputs.append(Input(scope.name(name), given.shape, given.dtype == "uint8"))
    chosen = {name: op.inputs[0] for op in listing.operators if op.kind in _CHOICES for name in op.outputs}
    outputs = sorted(map(scope.name, schema.outputs(module["signature"])), key=chosen.__contains__)
    outputs = [chosen.get(name, name) for name in outputs]
    return Program(_OPSET, inputs, listing.operators, outputs, file.entries, "pytorch")


def _tensors(arguments: Any) -> list[str]:
    """The names of the tensors among some arguments."""
    names = []
    for kind, value in map(schema.variant, arguments):
        listed = {"as_tensor": [value], "as_tensors": value}.get(kind, [])
        names += [tensor["name"] for tensor in listed]
    return names


@dataclasses.dataclass(frozen=True)
class _Scope:
    """A graph, with our name for each tensor that it gets from outside, and the prefix of the others."""

    graph: Any
    outer: dict[str, str]
    prefix: str

    def name(self, tensor: str) -> str:
        return self.outer.get(tensor) or self.prefix + tensor

    def described(self, tensor: str) -> rules.Described:
        meta = self.graph["tensor_values"][tensor]
        meta = meta.get("meta", meta)
        shape = tuple(map(schema.number, meta["sizes"]))
        require(all(side is None or type(side) is int for side in shape), f"{tensor} has no proper shape")
        return rules.Described(shape, schema.TYPES.get(meta["dtype"], ""))

    def value(self, argument: Any, inputs: list[str]) -> Any:
        """An argument as plain data. A tensor is appended to `inputs`, and stands as its place there."""
        kind, value = schema.variant(argument)
        if kind == "as_tensor":
            inputs.append(self.name(value if isinstance(value, str) else value["name"]))
            return rules.Place(len(inputs) - 1)
        if kind == "as_tensors":
            return [self.value({"as_tensor": tensor}, inputs) for tensor in value]
        if kind in ("as_optional_tensors", "as_sym_ints", "as_sym_floats", "as_sym_bools"):
            return [self.value(item, inputs) for item in value]
        if kind in ("as_optional_tensor", "as_sym_int", "as_sym_float", "as_sym_bool"):
            return self.value(value, inputs)
        if kind == "as_name":
            tables = [self.graph[table] for table in _NUMBERS if value in self.graph.get(table, ())]
            return schema.number(tables[0][value])
        return None if kind == "as_none" else value


class _Listing:
    """Collects operators. One that works in place is listed as if it made a new tensor."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._memory: dict[str, str] = {}  # The tensor of which each one may be a view.
        self._writes: dict[str, int] = {}  # How often that was written to.
        self._seen: dict[str, int] = {}  # And how often, when each tensor was made.

    def add(self, scope: _Scope) -> None:
        for node in scope.graph["nodes"]:
            require(len(self.operators) < MOST_PARTS, f"it has over {MOST_PARTS:,} operators")
            kind = ".".join(node["target"].removeprefix("torch.ops.").split(".")[:2])
            made = _tensors(node["outputs"])
            if node["target"].endswith(_CONTEXTS):
                self._inline(scope, [given["arg"] for given in node["inputs"]], made)
            elif made or kind.endswith("_"):  # The others check or compute sizes, which are recorded.
                self._operator(scope, kind, node, made)

    def _inline(self, scope: _Scope, arguments: list[Any], made: list[str]) -> None:
        """The body of a `with torch.no_grad()` is a graph of its own."""
        (graph,) = (value["graph"] for kind, value in map(schema.variant, arguments) if kind == "as_graph")
        outer = dict(zip(_tensors(graph["inputs"]), map(scope.name, _tensors(arguments)), strict=True))
        inner = _Scope(graph, outer, scope.prefix + f"{len(self.operators)}_")
        self.add(inner)
        scope.outer.update(zip(made, map(inner.name, _tensors(graph["outputs"])), strict=True))

    def _operator(self, scope: _Scope, kind: str, node: Any, made: list[str]) -> None:
        in_place, kind, inputs = kind.endswith("_"), kind.removesuffix("_"), list[str]()
        given = [item for item in node["inputs"] if item["name"] != rules.ONLY_DESCRIBED.get(kind)]
        arguments = {str(item["name"]): scope.value(item["arg"], inputs) for item in given}
        outputs = tuple(map(scope.name, made))
        weights = (name.removesuffix(".weight") for name in inputs if name.endswith(".weight"))
        name = next(weights, "".join(outputs[:1]).lstrip("%"))
        if any(self._writes.get(self._memory.get(x, x), 0) != self._seen.get(x, 0) for x in inputs):
            kind += " after a write into a view of its input"
        if inputs and (in_place or kind in rules.VIEWS):
            memory = self._memory.get(inputs[0], inputs[0])
            self._writes[memory] = self._writes.get(memory, 0) + in_place
            self._memory |= dict.fromkeys(outputs, memory)
            self._seen |= dict.fromkeys(outputs, self._writes[memory])
        attributes = {"arguments": arguments, "result": scope.described(made[0]) if made else None}
        self.operators.append(Operator(name, kind, tuple(inputs), outputs, attributes))

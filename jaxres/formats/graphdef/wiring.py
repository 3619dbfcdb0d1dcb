"""What a graph computes outside training: its nodes in order, without the branches that are not taken."""

import dataclasses
import graphlib
import re

from jaxres.errors import JaxresError
from jaxres.formats.common.composer import require, translating
from jaxres.formats.graphdef.reader import GraphDef
from jaxres.formats.onnx.reader import Operator

_BOOL = 10
_PASSING = ("Identity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape")
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_SEVERAL = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}
_MOST_OUTPUTS = 256
# What follows a network's output: choices of a class, losses and summaries.
_READS_OUTPUT = re.compile(r"ArgMax|(In)?TopK(V2)?|\w*CrossEntropyWithLogits|\w+Summary|Assert")


def operators(graph: GraphDef) -> list[Operator]:
    """The nodes that run, but for constants and those that only pass a tensor on.

    A node's first output has its name, and the second is `NAME:1`.
    """
    found: list[Operator] = []
    live: dict[str, str] = {}  # For each tensor that is computed, the one that it is a copy of.
    running: set[str] = set()
    truths: dict[str, bool] = {}
    for node in _in_order(graph.nodes):
        with translating(node.name, node.kind):
            given = [name.removesuffix(":0") for name in node.inputs if not name.startswith("^")]
            inputs = [live.get(name, name) for name in given if name in live or _is_extra(name, running)]
            waits = all(name[1:] in running for name in node.inputs if name.startswith("^"))
            if not (inputs if node.kind in ("Merge", "RefMerge") else waits and len(inputs) == len(given)):
                continue
            if node.kind not in ("Switch", "RefSwitch"):
                running.add(node.name)
            truth = _truth(node, graph, [truths.get(name) for name in inputs])
            if truth is not None:
                live[node.name], truths[node.name] = node.name, truth
            elif node.kind in ("Switch", "RefSwitch"):
                require(inputs[1] in truths, "the branch depends on more than a constant or a flag")
                live[f"{node.name}:1" if truths[inputs[1]] else node.name] = inputs[0]
            elif node.kind == "IdentityN":
                live |= dict(zip(_outputs(node.name, len(inputs)), inputs, strict=True))
            elif node.kind in (*_PASSING, "Merge", "RefMerge") or _takes_default(node, inputs, graph):
                (live[node.name],) = inputs
            else:
                count = node.attributes[_SEVERAL[node.kind]] if node.kind in _SEVERAL else 1
                require(count <= _MOST_OUTPUTS, f"it has {count} outputs")
                live[node.name] = node.name
                if node.name not in graph.constants:
                    kind = "Placeholder" if node.kind in _PLACEHOLDERS else node.kind
                    reads = () if kind == "Placeholder" else tuple(inputs)
                    outputs = _outputs(node.name, count)
                    found.append(dataclasses.replace(node, kind=kind, inputs=reads, outputs=outputs))
    return found


def main_output(listed: list[Operator]) -> str:
    """A graph does not name its outputs. This is the end of the longest way from an input, before any loss."""
    depths: dict[str, int] = {}
    after: set[str] = set()
    for operator in listed:
        reached = [depths[name] for name in operator.inputs if name in depths]
        if _READS_OUTPUT.fullmatch(operator.kind) or any(
            name.split(":")[0] in after for name in operator.inputs
        ):
            after.add(operator.name)
        elif reached or operator.kind == "Placeholder" or operator.kind.startswith("Decode"):
            depths |= dict.fromkeys(operator.outputs, max(reached, default=0) + 1)
    require(depths, "it has no input")
    return max(depths, key=depths.__getitem__)


def _in_order(nodes: list[Operator]) -> list[Operator]:
    """The file's order, except that a node's inputs come before it."""
    by_name = {node.name: node for node in nodes}
    require(len(by_name) == len(nodes), "two of its nodes have the same name")
    sources = {node.name: [name.lstrip("^").split(":")[0] for name in node.inputs] for node in nodes}
    for name, read in sources.items():
        lost = [source for source in read if source not in by_name]
        require(not lost, f"its node {name} reads {''.join(lost[:1])}, which is missing")
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        raise JaxresError(f"it has a loop, through {error.args[1][0]}") from error
    ordered: dict[str, Operator] = {}
    waiting = [(name, False) for name in reversed(by_name)]
    while waiting:
        name, ready = waiting.pop()
        if ready:
            ordered[name] = by_name[name]
        elif name not in ordered:
            waiting += [(name, True), *((source, False) for source in reversed(sources[name]))]
    return list(ordered.values())


def _outputs(name: str, count: int) -> tuple[str, ...]:
    return (name, *(f"{name}:{index}" for index in range(1, count)))


def _is_extra(tensor: str, running: set[str]) -> bool:
    """Whether it is a later output of a node that runs, such as a batch norm's mean."""
    return ":" in tensor and tensor.split(":")[0] in running


def _takes_default(node: Operator, inputs: list[str], graph: GraphDef) -> bool:
    """An input with a default is a setting, such as a dropout's rate, unless it is a batch of images."""
    return node.kind == "PlaceholderWithDefault" and (
        len(node.attributes.get("shape") or ()) < 4 or inputs[0] not in graph.constants
    )


def _truth(node: Operator, graph: GraphDef, inputs: list[bool | None]) -> bool | None:
    """The value of a flag outside training; None for any other node."""
    first, entry = next(iter(inputs), None), graph.constants.get(node.name)
    if entry and entry.dtype == bool and not entry.shape:
        return bool(entry.read())
    if node.kind in _PLACEHOLDERS and node.attributes.get("dtype") == _BOOL:
        if re.search(r"(?i)test|infer|eval", node.name.rpartition("/")[2]):
            return True
        return bool(first) and not re.search(r"(?i)train|phase", node.name)
    if first is None or node.kind not in ("LogicalNot", "Squeeze"):
        return None
    return first != (node.kind == "LogicalNot")

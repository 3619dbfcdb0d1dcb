"""Joining each batch norm with its neighbours, so that a map passes through memory fewer times."""

import collections
import dataclasses
from collections.abc import Container, Mapping

from jaxres import layers
from jaxres.graph.graph import Graph, Node
from jaxres.layers import fused
from jaxres.layers.base import Shape

_GAINS = "/"
"""Marks a reading of a folded norm itself, where its name alone may stand for the convolution that took it in."""


def fuse(graph: Graph, inputs: Mapping[str, Shape], settled: Container[str]) -> Graph:
    """The same function of the same variables, for inputs of these shapes, in fewer nodes and without taps.

    A batch norm takes in the sum and the ReLU after it. Where those are `settled`, as in inference, the
    convolution before it takes in all three.
    """
    shapes, readers = dataclasses.replace(graph, inputs=inputs).shapes(), collections.defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    only_reader = {
        n: own[0] for n, own in readers.items() if len(own) == 1 and n not in graph.outputs.values()
    }
    instead: dict[str, list[Node]] = {}
    renamed: dict[str, str] = {}
    for norm in (node for node in graph.nodes if isinstance(node.layer, layers.BatchNorm)):
        chain, shortcut = [norm], []
        after = only_reader.get(norm.name)
        adds = after and isinstance(after.layer, layers.Add) and after.name not in instead
        if after and adds and [shapes[name] for name in after.inputs] == [shapes[norm.name]] * 2:
            chain, shortcut = [norm, after], [name for name in after.inputs if name != norm.name]
        after = only_reader.get(chain[-1].name)
        relu = bool(after and isinstance(after.layer, layers.Activation) and after.layer.kind == "relu")
        chain += [after] if after and relu else []
        before = graph.by_name.get(norm.inputs[0])
        folds = chain[-1].name in settled
        if folds and before and isinstance(before.layer, layers.Conv) and before.name in only_reader:
            folded = fused.FoldedNorm(**norm.layer.settings(), features=before.layer.features, parent=None)
            layer = fused.FusedConv(**before.layer.settings(), relu=relu, parent=None)
            made = [Node(norm.name, folded, before.inputs)]
            made.append(Node(before.name, layer, (*before.inputs, _GAINS + norm.name, *shortcut)))
            chain = [before, *chain]
        else:
            made = [
                Node(
                    norm.name,
                    fused.FusedNorm(**norm.layer.settings(), relu=relu, parent=None),
                    (*norm.inputs, *shortcut),
                )
            ]
        instead |= {node.name: [] for node in chain} | {chain[-1].name: made}
        renamed |= {chain[-1].name: made[-1].name, _GAINS + norm.name: norm.name}

    nodes = [new for node in graph.nodes for new in instead.get(node.name, [node])]
    return Graph(
        graph.inputs,
        tuple(
            dataclasses.replace(n, inputs=tuple(renamed.get(name, name) for name in n.inputs)) for n in nodes
        ),
        {output: renamed.get(name, name) for output, name in graph.outputs.items()},
        {},
    )

"""Joining each batch norm with its neighbours, so that a map passes through memory fewer times.

The joined layers run on the kernels. They exist for one pass, and are never stored.
"""

import collections
import dataclasses
import functools
from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp

from jaxres import layers
from jaxres.backends.cpu.kernels.conv import conv
from jaxres.backends.cpu.kernels.finish import Finish
from jaxres.backends.cpu.kernels.norm import batch_norm
from jaxres.graph.graph import Graph, Node
from jaxres.layers.base import Shape, Weight, Weights

_GAINS = "/"
"""Marks a reading of a folded norm itself, where its name alone may stand for the convolution that took it in."""


class FusedNorm(layers.BatchNorm):
    """Batch norm, plus a second input if there is one, and with `relu` a ReLU."""

    relu: bool = False

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        joined = functools.partial(batch_norm, shortcut=inputs[1] if inputs[1:] else None, relu=self.relu)
        return self._normalize(joined, weights, inputs[0], train)


class FoldedNorm(layers.BatchNorm):
    """Gives the gain and the bias that a batch norm comes to in inference. It ignores its input."""

    features: int = 0

    def weights(self, *shapes: Shape) -> dict[str, Weight]:
        return super().weights((self.features,))

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        own = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), weights)
        gain = own.get("scale", 1) * jax.lax.rsqrt(own["var"] + self.epsilon)
        return jnp.stack([gain, own.get("bias", 0) - own["mean"] * gain])


class FusedConv(layers.Conv):
    """A convolution in inference. Its further inputs are a `FoldedNorm`'s output and, if any, a shortcut."""

    relu: bool = False
    bfloat16: bool = False

    def compute(self, weights: Weights, inputs: tuple[jax.Array, ...], train: bool) -> jax.Array:
        x, (gain, bias), *shortcut = inputs
        bias = bias + gain * weights["bias"].astype(x.dtype) if self.bias else bias
        then = Finish(gain, bias, shortcut[0] if shortcut else None, self.relu)
        kernel, stride, pads, dilation = self._operands(weights, x)
        return conv(x, kernel, stride, pads, dilation, then, self.bfloat16)


def fuse(graph: Graph, inputs: Mapping[str, Shape], frozen: Container[str], bfloat16: bool = False) -> Graph:
    """The same function of the same variables, for inputs of these shapes, in fewer nodes and without taps.

    A batch norm takes in the sum and the ReLU after it. Where those are `frozen`, as in inference, the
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
        folds = chain[-1].name in frozen
        if folds and before and isinstance(before.layer, layers.Conv) and before.name in only_reader:
            folded = FoldedNorm(**norm.layer.settings(), features=before.layer.features, parent=None)
            layer = FusedConv(**before.layer.settings(), relu=relu, bfloat16=bfloat16, parent=None)
            made = [Node(norm.name, folded, before.inputs)]
            made.append(Node(before.name, layer, (*before.inputs, _GAINS + norm.name, *shortcut)))
            chain = [before, *chain]
        else:
            joined = FusedNorm(**norm.layer.settings(), relu=relu, parent=None)
            made = [Node(norm.name, joined, (*norm.inputs, *shortcut))]
        instead |= {node.name: [] for node in chain} | {chain[-1].name: made}
        renamed |= {chain[-1].name: made[-1].name, _GAINS + norm.name: norm.name}

    nodes = [new for node in graph.nodes for new in instead.get(node.name, [node])]
    nodes = [
        dataclasses.replace(n, inputs=tuple(renamed.get(name, name) for name in n.inputs)) for n in nodes
    ]
    outputs = {output: renamed.get(name, name) for output, name in graph.outputs.items()}
    return Graph(graph.inputs, tuple(nodes), outputs, {})

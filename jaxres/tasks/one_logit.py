"""A head of one logit, which is a sigmoid's for two classes unless the labels or `--task` make it a number."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from jaxres import layers
from jaxres.graph.graph import Node
from jaxres.model import Model, infer
from jaxres.surgery import head, trees

_ADDED = "two_classes"


def applies(model: Model) -> bool:
    """Whether the model has such a head. One that jaxres made for a single named class is none."""
    if model.heads or model.multi_label or model.num_classes != 1:
        return False
    return len(model.classes or ()) != 1 or any(own.hint == "task" for own in model.assumptions)


def names(classes: list[str] | None) -> list[str] | None:
    """Those of both classes. A single name is that of the second, whose probability the sigmoid is."""
    return [f"not {classes[0]}", *classes] if classes and len(classes) == 1 else classes


def as_two_classes(model: Model) -> Model:
    """The model with a logit of 0 before its own, so that the softmax is the sigmoid."""
    graph, changes = model.graph, dict[str, Any](classes=names(model.classes), heads=())
    if not graph:
        return model.replace(network=_AfterZero(functools.partial(infer, model.network)), **changes)
    last = graph.by_name[graph.outputs["logits"]]
    if isinstance(last.layer, layers.Activation) and last.layer.kind == "sigmoid":
        graph = graph.slice({**graph.outputs, "logits": last.inputs[0]})
    if nodes := head.classifiers(graph):
        owners = {f"params/{node.name}" for node in nodes}
        wider = {
            key: np.concatenate([np.zeros_like(value), value], axis=-1)
            for key, value in trees.flatten(model.variables).items()
            if key.rpartition("/")[0] in owners
        }
        graph = graph.with_nodes(*(node.changed(features=2) for node in nodes))
        return head.with_graph(model, graph, wider, **changes)
    kernel = np.array([[0, 1]], np.float32)
    layer = layers.Conv(2, 1, bias=True, parent=None) if model.segments else layers.Dense(2, parent=None)
    added = {
        f"params/{_ADDED}/kernel": kernel[None, None] if model.segments else kernel,
        f"params/{_ADDED}/bias": np.zeros(2, np.float32),
    }
    nodes = [*graph.nodes, Node(_ADDED, layer, (graph.outputs["logits"],))]
    graph = dataclasses.replace(graph, nodes=tuple(nodes), outputs={"logits": _ADDED})
    return head.with_graph(model, graph, added, **changes)


class _AfterZero(nn.Module):
    """The same for a module without a graph, in inference."""

    outputs: Callable[[Any, Any], dict[str, Any]]

    def __call__(self, batch: Any) -> Any:
        logit = self.outputs(self.variables, batch)["logits"]
        return jnp.concatenate([jnp.zeros_like(logit), logit], axis=-1)

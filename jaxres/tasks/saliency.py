"""Class-activation maps: Grad-CAM (Selvaraju et al. 2017) on a graph's last feature map."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres.errors import JaxresError
from jaxres.graph.graph import Graph
from jaxres.graph.replay import Replay
from jaxres.model import Model, infer


def maps(model: Model, batch: np.ndarray, classes: np.ndarray) -> np.ndarray | None:
    """For each normalised image, how much each place speaks for its class; None if the network has no such map."""
    tail = model.graph and _tail(model.graph, batch.shape[1:3])
    if not tail:
        return None

    @jax.jit
    def weighted(variables: dict[str, Any], batch: jax.Array, classes: jax.Array) -> jax.Array:
        (features,) = infer(model.network, variables, batch, tuple(tail.inputs)).values()

        def chosen(features: jax.Array) -> jax.Array:
            return jnp.take_along_axis(
                jnp.asarray(Replay(tail).apply(variables, features)), classes[:, None], 1
            ).sum()

        return jax.nn.relu((features * jax.grad(chosen)(features).mean((1, 2), keepdims=True)).sum(-1))

    return np.asarray(weighted(model.variables, batch, classes))


def _tail(graph: Graph, size: tuple[int, int]) -> Graph | None:
    """The end of the network, from the last map of more than one pixel that the logits depend on alone."""
    main, shapes = graph.slice({"logits": "logits"}), graph.shapes(size)
    for node in reversed(main.nodes):
        if len(shapes[node.name]) == 3 and math.prod(shapes[node.name][:2]) > 1:
            try:
                return main.slice(main.outputs, [node.name])
            except JaxresError:
                continue
    return None

"""A model's start: another number of input channels."""

import dataclasses

import numpy as np

from jaxres import layers, settings
from jaxres.errors import JaxresError
from jaxres.graph.graph import Graph, Node
from jaxres.model import Model, graph_of
from jaxres.surgery import trees
from jaxres.surgery.head import with_graph

_KEEPS_CHANNELS = (layers.Pad, layers.Resize, layers.Scale, layers.Subsample, layers.AvgPool, layers.MaxPool)


def first_convs(graph: Graph) -> list[Node] | None:
    """The convolutions that read the image, or None if a layer that cannot be adapted reads it too."""
    found, names = [], list(graph.inputs)
    for name in names:
        for node in graph.readers(name):
            if isinstance(node.layer, layers.Conv) and node.layer.groups == 1:
                found.append(node)
            elif not isinstance(node.layer, _KEEPS_CHANNELS):
                return None
            elif node.inputs[0] == name:
                names.append(node.name)
    return found


def adapt_kernel(kernel: np.ndarray, channels: int, from_bgr: bool = False) -> np.ndarray:
    """An HWIO kernel for another number of input channels.

    With one or two, each gets an equal share of the old channels' sum, so an image whose channels are equal
    gives the same output. Otherwise the last ones are dropped, or new ones start at zero.
    """
    old = kernel.shape[2]
    if 3 <= channels < old:
        return kernel[:, :, :channels]
    if channels < old:
        return np.repeat(kernel.sum(2, keepdims=True) / channels, channels, axis=2)
    if (old, channels) == (1, 3):  # A grey model sees the luma of a colour image, as it did before.
        return kernel * np.array([0.299, 0.587, 0.114], kernel.dtype)[:, None]
    return np.pad(kernel[:, :, ::-1] if from_bgr else kernel, ((0, 0), (0, 0), (0, channels - old), (0, 0)))


def adapt_stem(model: Model, in_channels: int) -> Model:
    """The model for images with another number of channels. Its preprocessing, and so the loader, follow.

    One channel reads any image as grey. Counts other than 1 and 3 read a file's own bands.
    """
    graph, before = graph_of(model, "adapt the stem"), model.preprocessing
    channels = settings.check(settings.Count, in_channels, "in_channels")
    if channels == before.bands:
        return model
    convs = first_convs(graph)
    if not convs:
        raise JaxresError("Cannot adapt the stem: the network does not start with a plain convolution.")
    flat = trees.flatten(model.variables)
    keys = [f"params/{node.name}/kernel" for node in convs]
    kernels = {key: adapt_kernel(np.asarray(flat[key]), channels, before.channels == "bgr") for key in keys}
    graph = dataclasses.replace(graph, inputs=dict.fromkeys(graph.inputs, (None, None, channels)))
    return with_graph(model, graph, kernels, preprocessing=before.for_bands(channels))

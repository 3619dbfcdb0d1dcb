"""Writing a model as one safetensors file, which `graphs/safetensors.py` reads back."""

import base64
import json

import numpy as np
import safetensors.numpy

from jaxres import console, files
from jaxres.checkpoint import model_folder
from jaxres.formats.exporters import timm_layout
from jaxres.formats.graphs.safetensors import VERSION
from jaxres.model import Model
from jaxres.surgery import trees


def write(model: Model, path: files.Path) -> None:
    """Writes timm's names and axes where timm computes the same with them, and otherwise ours.

    The metadata holds `classes`, `preprocessing` and the graph, each as JSON.
    """
    graph = model.require_graph("export to safetensors")
    tensors = {key: trees.to_numpy(leaf) for key, leaf in trees.flatten(model.variables).items()}
    described = model_folder.describe(model)
    stated = {
        "classes": described["classes"],
        "preprocessing": described["preprocessing"],
        "jaxres_version": VERSION,
    }
    if model.preprocessing.mean_image is not None:  # As a tensor it would fail PyTorch's strict loading.
        image = np.asarray(model.preprocessing.mean_image, "<f4")
        stated["mean_image"] = {"shape": image.shape, "float32": base64.b64encode(image.tobytes()).decode()}

    try:
        layout = timm_layout.convert(graph, tensors)
    except timm_layout.NotTimmError as reason:
        kind = "flax"
        console.say(
            f"timm and torchvision have no such network: {reason}. {path.name} keeps jaxres's names and axis "
            "order, and opens with jaxres.load. For other tools, export to .onnx."
        )
    else:
        kind, graph, tensors = "pt", layout.graph, layout.tensors
        stated["jaxres_names"] = layout.names
        if layout.changes:
            console.say(f"To make the network timm's, with the same logits: {'; '.join(layout.changes)}.")
        if layout.arguments:
            stated["timm_arguments"] = layout.arguments
            given = ", ".join(f"{name}={value!r}" for name, value in layout.arguments.items())
            console.say(f"For the same logits, give timm.create_model {given}.")

    stated["jaxres_graph"] = graph.to_json()
    metadata = {"format": kind} | {key: json.dumps(value) for key, value in stated.items()}
    data = safetensors.numpy.save(
        {name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata
    )
    with files.writing(path):
        path.write_bytes(data)

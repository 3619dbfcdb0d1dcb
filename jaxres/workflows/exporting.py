"""Writing a model for other tools."""

from typing import Any

from jaxres import files
from jaxres.errors import JaxresError
from jaxres.formats import exporters
from jaxres.model import Model
from jaxres.settings import Hints
from jaxres.workflows import models

_FORMATS = ("safetensors", "onnx")
_NOT_WRITTEN: tuple[str, ...] = (
    "pt",
    "pth",
    "bin",
    "ckpt",
    "h5",
    "keras",
    "npz",
    "caffemodel",
    "msgpack",
    "tflite",
    "pb",
)
_NOT_WRITTEN += ("th", "pkl", "hdf5", "tar", "zip")


def export(
    source: Model | files.Location, out: files.Location, *, overwrite: bool = False, **hints: Any
) -> None:
    """Writes a model in the format that the name `out` asks for.

    Args:
        source: a model or any SOURCE.
        out: a `.safetensors` file, an `.onnx` file, or a folder, as for `save`.
        overwrite: replace what is there. A file is replaced only once the new one is whole.
        **hints: as for `load`.
    """
    path = files.locate(out)
    kind = path.suffix.lower().lstrip(".")
    if kind in _NOT_WRITTEN:
        raise JaxresError(
            f"jaxres does not write .{kind} files. Name a .safetensors file, an .onnx file or a folder."
        )
    model = models.checked(models.as_model(source, Hints.only(hints)))
    if kind not in _FORMATS:
        return models.save(model, path, overwrite=overwrite)
    model.require_graph(f"export to {kind}")
    files.refuse_existing(path, overwrite)
    with files.replacing(path) as whole:
        exporters.WRITERS[f".{kind}"](model, whole)

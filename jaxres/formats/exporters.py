"""Writing a model for other tools. Each exporter is imported on use, as it needs its format's library."""

from collections.abc import Callable

from jaxres import files
from jaxres.model import Model


def _safetensors(model: Model, path: files.Path) -> None:
    from jaxres.formats.safetensors import exporter

    exporter.write(model, path)


def _onnx(model: Model, path: files.Path) -> None:
    from jaxres.formats.onnx import exporter

    exporter.write(model, path)


WRITERS: dict[str, Callable[[Model, files.Path], None]] = {".safetensors": _safetensors, ".onnx": _onnx}
"""By a file's suffix in lower case, the function that writes a model there."""

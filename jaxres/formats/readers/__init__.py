"""Readers: from a file's bytes to named tensors.

Each module has `recognises(probe)` and `read(path)`, which gets a local path. A format of several files
also has `entry_points(path)`: for a folder, a prefix or any of its files, the file or folder that stands
for each checkpoint there, best first. `companions(path)` then lists the other files that `read` opens.
Every reader is imported to recognise a file, so a heavy library is imported inside `read`.
"""

import importlib
from types import ModuleType

# Formats without a signature come last.
_NAMES = ("safetensors", "pytorch", "npz", "keras", "tensorflow", "orbax", "flax_msgpack", "onnx", "caffe")


def readers() -> list[ModuleType]:
    """All readers, in the order in which they are tried."""
    return [importlib.import_module(f"{__name__}.{name}") for name in _NAMES]

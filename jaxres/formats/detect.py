"""Finding the checkpoint at a location, and its reader."""

import atexit
import dataclasses
import shutil
import tempfile

from jaxres import files
from jaxres.errors import JaxresError, brief, some
from jaxres.formats.readers import safetensors
from jaxres.formats.tensor_file import TensorFile

_READERS = (safetensors,)
_FORMATS = "safetensors files and jaxres folders"
WEIGHT_NAMES = ("model.safetensors",)
"""The names that the hub's libraries give to weights, best first."""
SIDECARS = {"config": "config.json", "processor": "preprocessor_config.json"}


def open_tensors(path: files.Path) -> TensorFile:
    """Opens a checkpoint file, or the one in a folder, with the config files beside it."""
    path = _choose(path) if path.is_dir() else path
    start = _start(path)
    reader = next((reader for reader in _READERS if reader.recognises(start)), None)
    if reader is None:
        raise JaxresError(f"{path} {_what_it_is(start)}")
    beside = {field: path.parent / name for field, name in SIDECARS.items()}
    sidecars = {field: files.read_json(file) for field, file in beside.items() if file.exists()}
    return dataclasses.replace(reader.read(_local(path)), **sidecars)


def _choose(folder: files.Path) -> files.Path:
    for name in WEIGHT_NAMES:
        if (folder / name).exists():
            return folder / name
    candidates = [child for child in files.children(folder) if not child.is_dir()]
    found = [path for path in candidates if any(reader.recognises(_start(path)) for reader in _READERS)]
    if len(found) > 1:
        raise JaxresError(f"{folder} holds several checkpoints: {some([p.name for p in found])}. Name one.")
    if not found:
        raise JaxresError(f"{folder} holds no checkpoint that jaxres reads ({_FORMATS}). Check the path.")
    return found[0]


def _start(path: files.Path) -> bytes:
    try:
        with path.open("rb") as file:
            return bytes(file.read(512))
    except OSError as error:
        raise JaxresError(f"Cannot read {path}: {error.strerror or brief(error)}. Check the path.") from error


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, probably an error page saved in place of the weights. Download the raw file."
    return f"is not in a format that jaxres reads ({_FORMATS}). Check the path, or convert the file."


def _local(path: files.Path) -> files.Path:
    """Readers map files into memory, so a remote one is fetched, and kept until the process ends."""
    if not files.is_remote(path):
        return path
    folder = tempfile.mkdtemp(prefix="jaxres-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path.copy(files.Path(folder) / path.name)
    return files.Path(folder) / path.name

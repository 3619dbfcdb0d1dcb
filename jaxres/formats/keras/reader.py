"""Keras: `.h5` (a whole model or its weights), `.weights.h5`, and `.keras`, zipped or as a folder."""

import dataclasses
import json
import shutil
import tempfile
import zipfile
from typing import Any

from jaxres import files
from jaxres.errors import JaxresError, brief
from jaxres.formats.common.reading import Probe, TensorFile
from jaxres.formats.keras import hdf5, names

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"
_LONGEST_CONFIG = 16 << 20


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """What a file says of its network.

    Attributes:
        config: the model's config, unchecked; None if it is too long, or no JSON.
        backend: what Keras ran on, or empty.
    """

    config: Any
    backend: str


def recognises(probe: Probe) -> bool:
    """An HDF5 file, or a zip file of a config and weights."""
    if probe.start.startswith(hdf5.SIGNATURE):
        return True
    return _CONFIG in probe.members and any(name.startswith("model.weights.") for name in probe.members)


def companions(path: files.Path) -> list[files.Path]:
    """The config of an unzipped `.keras` file."""
    config = path.parent / _CONFIG
    return [config] if path.name == _WEIGHTS and config.exists() else []


def read(path: files.Path) -> TensorFile:
    """Lists the tensors as `<layer>/<kernel, bias, gamma, ...>`, or by their paths if layers have no names."""
    text: str | bytes | None
    if Probe.of(path).start.startswith(hdf5.SIGNATURE):
        contents = hdf5.contents(str(path), str(path))
        text = next((config.read_bytes() for config in companions(path)), None)
    else:
        contents, text = _unzip(path)
    facts = {name: "".join(values) for name, values in contents.texts[""].items()}
    text = facts.get("model_config", text)
    saved = SavedModel(_parse(text), facts.get("backend", ""))

    named = names.names(contents, saved.config)
    entries = {named[location]: entry for location, entry in contents.arrays.items()}
    # Theano's weights alone also go to the translator, which refuses them: a dialect would not notice.
    described = text is not None or saved.backend == "theano"
    return TensorFile("keras", entries, outputs_first=False, graph=saved if described else None)


def _parse(text: str | bytes | None) -> Any:
    try:
        return json.loads(text) if text and len(text) <= _LONGEST_CONFIG else None
    except (ValueError, RecursionError):
        return None


def _unzip(path: files.Path) -> tuple[hdf5.Contents, bytes]:
    """Unpacks the weights into a temporary file, as h5py seeks often and a zip member seeks slowly."""
    most = hdf5.MOST_EXPANSION * path.stat().length
    limits = {_CONFIG: min(most, _LONGEST_CONFIG), _WEIGHTS: most}
    with tempfile.NamedTemporaryFile(prefix="jaxres-") as copy:
        try:
            with zipfile.ZipFile(str(path)) as archive:
                if _WEIGHTS not in archive.namelist():
                    raise JaxresError(
                        f"{path} holds its weights in shards or as npz, not as {_WEIGHTS}. "
                        "Save the model again with model.save and no further options."
                    )
                for name, limit in limits.items():
                    if archive.getinfo(name).file_size > limit:
                        raise JaxresError(
                            f"The Keras file {path} is past jaxres's limits: its {name} unpacks to more than "
                            f"{limit:,} bytes. Save the weights alone, with model.save_weights."
                        )
                with archive.open(_CONFIG) as member:
                    text = member.read(_LONGEST_CONFIG)
                with archive.open(_WEIGHTS) as member:
                    shutil.copyfileobj(member, copy)
            copy.flush()
        except JaxresError:
            raise
        except Exception as error:  # zipfile has many errors for a damaged file.
            raise JaxresError(
                f"Cannot unpack {path} ({brief(error)}). If it is incomplete or damaged, download it again."
            ) from error
        return hdf5.contents(copy.name, str(path)), text

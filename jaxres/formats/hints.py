"""Applying the user's hints to what a source says."""

import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from jaxres import assumptions, files
from jaxres.errors import JaxresError, brief
from jaxres.formats import class_file
from jaxres.formats.caffe import reader as caffe
from jaxres.preprocessing import GEOMETRY, NORMALIZATION, RANGE, Preprocessing
from jaxres.settings import Hints


def preprocessing(stated: Preprocessing, hints: Hints) -> Preprocessing:
    """The preprocessing with each hint in place of what it overrides."""
    plain = ("size", "interpolation", "standardize", "channels")
    changes: dict[str, Any] = {
        name: getattr(hints, name) for name in plain if getattr(hints, name) is not None
    }
    if hints.channels and {"gray": 1, "raw": stated.bands}.get(hints.channels, 3) != stated.bands:
        raise JaxresError(
            f"--channels {hints.channels} does not fit a model with {stated.bands} input channels. "
            "To change their number, use --in-channels (jaxres.adapt_stem)."
        )
    if hints.channels and {hints.channels, stated.channels} == {"rgb", "bgr"}:
        changes |= {"mean": stated.mean[::-1], "std": stated.std[::-1]}  # Each colour keeps its own.
        changes |= {} if stated.mean_image is None else {"mean_image": stated.mean_image[..., ::-1]}
    for name, values in (("mean", hints.mean), ("std", hints.std)):
        if values:
            changes[name] = values * stated.bands if len(values) == 1 else values
            changes.setdefault("standardize", False)
    if hints.mean:
        changes["mean_image"] = None
    if hints.mean_image:
        bgr = (hints.channels or stated.channels) == "bgr"
        changes |= {"mean_image": read_mean_image(files.locate(hints.mean_image), bgr), "standardize": False}
    if hints.pixel_range:
        changes |= {"pixel_range": hints.pixel_range, "windowed": True}
    if hints.crop:
        changes |= {"crop": hints.crop, "keep_sized": False}
    return stated.replace(**changes)


def still_assumed(assumed: assumptions.Assumptions, hints: Hints) -> assumptions.Assumptions:
    """The assumptions, less what the hints on the input, the wiring and the classes say."""
    given = [name for name in (*NORMALIZATION, *GEOMETRY, *RANGE) if getattr(hints, name, None)]
    return assumptions.replaced(
        assumed, [*given, *hints.wiring_values] + ["classes"] * (hints.classes is not None)
    )


def classes(hint: Any, count: int | None = None) -> list[str]:
    """The names that `--classes` gives, for a head of `count` classes: a list, or a file of lines.

    A single logit may have two names: its sigmoid is the probability of the second.
    """
    if isinstance(hint, str | os.PathLike):
        names, where = (
            class_file.read(files.locate(hint), None if count == 1 else count).in_order(),
            str(hint),
        )
    elif isinstance(hint, Iterable):
        names, where = [str(name) for name in hint], "classes="
    else:
        raise JaxresError(
            f"--classes takes a file or a list of names, not {hint!r}. The head sets their number."
        )
    if count == 1 and len(names) not in (1, 2):
        raise JaxresError(
            f"{where} has {len(names)} names, but the model's head has one logit. Give two, one on a line: "
            "last the class whose probability is its sigmoid."
        )
    if count not in (None, 1, len(names)):
        raise JaxresError(
            f"{where} has {len(names)} names, but the model's head has {count} classes. "
            "Give one name for each, one on a line, with no title."
        )
    return names


def read_mean_image(path: files.Path, bgr: bool) -> np.ndarray:
    """A .npy array or a Caffe .binaryproto in the model's channel order (HWC or CHW), or a picture."""
    try:
        data = path.read_bytes()
        if caffe.is_blob(data[:4096]):
            blob = caffe.read_blob(path).read()
            image = np.moveaxis(blob.reshape((1, 1, 1, *blob.shape)[-3:]), 0, -1)
        elif data.startswith(b"\x93NUMPY"):
            image = np.atleast_3d(np.load(io.BytesIO(data), allow_pickle=False).squeeze())
            image = np.moveaxis(image, 0, -1) if image.shape[0] <= 4 < image.shape[-1] else image
        else:
            image = np.atleast_3d(np.asarray(Image.open(io.BytesIO(data))))[..., :: -1 if bgr else 1]
        with np.errstate(all="ignore"):
            image = np.ascontiguousarray(image, np.float32)
        if not np.isfinite(image).all():
            raise ValueError("some of its values are not finite")
        return image
    except (OSError, ValueError) as error:
        raise JaxresError(
            f"Cannot read the mean image {path} ({brief(error)}). Give a .npy file, a .binaryproto or a picture."
        ) from error

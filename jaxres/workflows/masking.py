"""A segmentation network's predictions: a mask for each image, at that image's size."""

import collections
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from jaxres import console, files, settings
from jaxres.data import images, loader
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.reporting import overlays
from jaxres.settings import Inference, Predicting


def predictions(
    model: Model, items: list[Any], how: Inference, wanted: Predicting, out: str | None
) -> Iterator[dict[str, Any]]:
    """For paths and arrays. With `out`, masks and overlays are written there."""
    for option in wanted.model_fields_set & {"top_k", "features", "layer"}:
        raise JaxresError(f"{settings.flag(option)} is not for a segmentation network. Leave it out.")
    if model.num_classes > len(overlays.PALETTE):
        raise JaxresError("A mask holds at most 256 classes. Call the model itself for its logits.")
    model = model.replace(preprocessing=model.preprocessing.whole())
    targets = _targets(items, files.locate(out), wanted.overwrite) if out else None

    def read(index: int) -> np.ndarray | images.BadImageError:
        try:
            item, raw = items[index], model.preprocessing.channels == "raw"
            return model.preprocessing.to_bands(
                images.read_image(item, raw) if isinstance(item, str) else item
            )
        except images.BadImageError as error:
            return error

    stream, skipped = loader.parallel(read, range(len(items)), None, ahead=2), 0
    with contextlib.closing(stream), console.progress("Predicting", len(items)) as show:
        for index, pixels in enumerate(stream):
            if isinstance(pixels, images.BadImageError):
                if (skipped := skipped + 1) == len(items):
                    raise pixels
                console.say(f"Skipping {items[index]}: {pixels.reason}.")
                continue
            name = items[index] if isinstance(items[index], str) else index
            logits = np.asarray(model(model.preprocess([pixels]), how.precision))[0]
            if not np.isfinite(logits).all():
                raise JaxresError(
                    f"The logits for {name} are not finite. Check the weights, --std and --precision."
                )
            mask = _mask(logits, pixels.shape[:2])
            shares = np.bincount(mask.ravel()) / mask.size
            label = model.classes[shares.argmax()] if model.classes else str(shares.argmax())
            found = {"image": name, "label": label, "probability": float(shares.max()), "mask": mask}
            yield found | (_written(pixels, mask, targets[index]) if targets else {})
            show(index + 1, "")


def _mask(logits: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The winning class at another size, one class at a time, since a photo's logits could fill the memory."""
    best, mask = np.full(size, -np.inf, np.float32), np.zeros(size, np.uint8)
    for index in range(logits.shape[-1]):
        own = np.asarray(
            Image.fromarray(logits[..., index]).resize((size[1], size[0]), Image.Resampling.BILINEAR)
        )
        mask[own > best], best = index, np.maximum(best, own)
    return mask


def _targets(items: list[Any], out: files.Path, overwrite: bool) -> list[dict[str, files.Path]]:
    """Each image's two files. They keep the folders in which the images differ."""
    paths = [files.real(files.locate(item)) for item in items if isinstance(item, str)]
    paths = ["/" + path.replace("://", "/").lstrip("/") for path in paths]
    start = os.path.commonpath([os.path.dirname(path) for path in paths] or ["/"])
    relative = (os.path.relpath(path, start) for path in paths)
    names = [next(relative) if isinstance(item, str) else str(index) for index, item in enumerate(items)]
    stems = collections.Counter(os.path.splitext(name)[0] for name in set(names))
    targets = []
    for name in names:
        stem = os.path.splitext(name)[0]
        stem = stem if stems[stem] == 1 else name
        targets.append({"mask": out / "masks" / f"{stem}.png", "overlay": out / "overlays" / f"{stem}.jpg"})
        for path in targets[-1].values():
            files.refuse_existing(path, overwrite)
    return targets


def _written(pixels: np.ndarray, mask: np.ndarray, paths: dict[str, files.Path]) -> dict[str, str]:
    for kind, picture in (("mask", overlays.indexed(mask)), ("overlay", overlays.over(pixels, mask))):
        with files.replacing(paths[kind]) as whole:
            picture.save(whole, quality=90)
    return {kind: str(path) for kind, path in paths.items()}

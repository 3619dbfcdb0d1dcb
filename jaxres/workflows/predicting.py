"""Predictions and features for any number of images."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxres import backends, cache, console, files, settings
from jaxres.data import folders, images, loader
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.reporting import outputs
from jaxres.settings import Hints, Inference, Predicting
from jaxres.surgery import head
from jaxres.training import hosts
from jaxres.workflows import masking, models


def predict(
    source: Model | files.Location, images: Any, *, quiet: bool = False, **options: Any
) -> list[dict[str, Any]]:
    """The most likely class of each image. Unreadable files among others are named and skipped.

    Args:
        source: a model or any SOURCE.
        images: a file, a folder, a uint8 array, a Pillow image, or a list of those.
        quiet: print no progress or notices.
        **options: every flag of `jaxres predict`, such as `top_k`, `csv`, `features` and the hints.

    Returns:
        For each image, its path (for an array, its index) as `image`, its `label` and that one's `probability`.
        `top_k` adds `top`, and a multi-label model adds `labels`, those over one half: lists of the same pairs.
        A segmentation network gives `mask`, an array of class numbers, and its commonest class as `label`. With
        `out`, `mask` and `overlay` are the paths of files in that folder.
    """
    with console.quiet(quiet):
        return list(predictions(source, images, options))


def predictions(
    source: Model | files.Location,
    images: Any,
    options: dict[str, Any],
    masks_to: str | None = None,
    prepare: Callable[[], None] = lambda: None,
) -> Iterator[dict[str, Any]]:
    """As `predict`, one at a time. The files that were asked for appear once the last has been taken.

    `prepare` is called before JAX's first computation, if there is more than one batch.
    """
    settings.refuse_unknown(options, Inference, Predicting, Hints)
    how, wanted, items = Inference.of(options), Predicting.of(options), list(_expanded(images))
    with hosts.explaining_failures(), contextlib.ExitStack() as stack:
        if len(items) > how.batch_size:
            prepare()
            stack.enter_context(backends.reusing_memory())
        stack.enter_context(cache.programs())
        table = wanted.csv and stack.enter_context(outputs.table(files.locate(wanted.csv), wanted.overwrite))
        matrix = wanted.features and stack.enter_context(
            outputs.matrix(files.locate(wanted.features), wanted.overwrite)
        )
        model = models.checked(models.as_model(source, Hints.of(options)))
        if model.segments:
            for prediction in masking.predictions(model, items, how, wanted, wanted.out or masks_to):
                if table:
                    table(
                        {key: value for key, value in prediction.items() if not isinstance(value, np.ndarray)}
                    )
                yield prediction
            return
        if wanted.out:
            raise JaxresError(
                "--out is for the masks of a segmentation network. For a table, pass --csv FILE."
            )
        layer, size, done = _layer(model, wanted), min(how.batch_size, len(items)), 0
        show = stack.enter_context(console.progress("Predicting", len(items)))
        for names, pixels in _batches(items, model, size):
            batch = model.preprocessing.normalize(
                np.pad(np.stack(pixels), ((0, size - len(pixels)), *[(0, 0)] * 3))
            )
            if layer and matrix:
                found = model.features(batch, [layer] + ["logits"] * bool(model.num_classes), how.precision)
                features = np.asarray(found[layer])[: len(names)]
                matrix(features.mean((1, 2)) if features.ndim == 4 else features)
            else:
                found = {"logits": model(batch, how.precision)}
            for name, logits in zip(
                names, np.asarray(found.get("logits", np.zeros((size, 0))), np.float64), strict=False
            ):
                prediction = _prediction(model, name, logits, wanted.top_k)
                if table:
                    table(prediction)
                yield prediction
            show(done := done + len(names), "")
    if done < len(items):
        console.say(f"Skipped {len(items) - done:,} of {len(items):,} images.")


def _layer(model: Model, wanted: Predicting) -> str | None:
    if not wanted.features:
        if wanted.layer:
            raise JaxresError("--layer says where features are taken. Pass --features FILE too.")
        if not model.num_classes:
            raise JaxresError(
                "The model is a backbone, without a head. Give it one with `jaxres finetune`, or pass --features FILE."
            )
        return None
    graph = model.require_graph("give features")
    heads = head.classifiers(graph)
    end = graph.taps.get(head.FEATURES) or next(iter(graph.outputs))
    return wanted.layer or (heads[0].inputs[0] if heads else end)


def _prediction(model: Model, name: Any, logits: np.ndarray, top_k: int | None) -> dict[str, Any]:
    if not np.isfinite(logits).all():
        raise JaxresError(f"The logits for {name} are not finite. Check the weights, --std and --precision.")
    if not len(logits):
        return {"image": name}
    probabilities = np.exp(
        logits - (np.logaddexp(logits, 0) if model.multi_label else np.logaddexp.reduce(logits))
    )
    order = np.argsort(-logits, kind="stable")

    def described(indices: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"label": model.classes[i] if model.classes else str(i), "probability": float(probabilities[i])}
            for i in indices
        ]

    return {
        "image": name,
        **described(order[:1])[0],
        **({"top": described(order[:top_k])} if top_k else {}),
        **({"labels": described(order[: (logits > 0).sum()])} if model.multi_label else {}),
    }


def _expanded(given: Any) -> Iterator[Any]:
    """Paths of files, and arrays."""
    single = isinstance(given, np.ndarray | jax.Array) and given.ndim < 4
    items = (
        [given]
        if single or isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
        else list(given)
    )
    if not items:
        raise JaxresError("No images were given. Name a file or a folder.")
    for item in items:
        if not isinstance(item, str | os.PathLike):
            yield item
        elif (path := files.locate(item)).is_dir():
            names = folders.listing(path).images
            if not names:
                raise JaxresError(f"{path} holds no images. Check the path.")
            yield from (os.path.join(path, name) for name in names)
        elif path.exists():
            yield os.fspath(item)
        else:
            raise JaxresError(f"{os.fspath(item)} does not exist. Check the path.")


def _batches(items: list[Any], model: Model, size: int) -> Iterator[tuple[list[Any], list[np.ndarray]]]:
    reader = Reader(lambda name: images.read_bytes(files.locate(name)), model.preprocessing)

    def fitted(index: int) -> np.ndarray | None:
        return (
            reader(items[index]) if isinstance(items[index], str) else model.preprocessing.fit(items[index])
        )

    names, pixels, found = [], [], False
    with contextlib.closing(loader.parallel(fitted, range(len(items)), None)) as stream:
        for index, image in enumerate(stream):
            if image is not None:
                names.append(items[index] if isinstance(items[index], str) else index)
                pixels.append(image)
                found = True
            if len(pixels) == size or (pixels and index == len(items) - 1):
                reader.report()
                yield names, pixels
                names, pixels = [], []
    if not found:
        raise images.BadImageError(items[0], reader.broken[items[0]])
    reader.report()

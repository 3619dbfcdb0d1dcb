"""Evaluating a model on labelled data, and predicting for images."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxres import console, files, settings
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.data import folders, images, labels, loader
from jaxres.data.examples import Examples
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.settings import Hints, Inference
from jaxres.training import devices, hosts
from jaxres.training.evaluation import Evaluation
from jaxres.training.tasks import Classification
from jaxres.workflows import datasets, models


def evaluate(
    source: Model | files.Location, data: files.Location, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Scores a model on labelled images. Classes are matched by name.

    Args:
        source: a model or any SOURCE.
        data: `class/image` folders. Of a folder with `train` and `val`, the validation part is scored.
        quiet: print no progress or notices.
        **options: `batch_size`, `precision`, and hints as for `load`.

    Returns:
        `count`, `loss`, `top1` and `top5` as fractions, and the number of unreadable images, `skipped`.
    """
    with console.quiet(quiet or not hosts.is_first()), hosts.explaining_failures():
        examples = datasets.for_scoring(data)
        model, how = _classifier(source, options)
        _say_if_trained_on(source, examples)
        examples = labels.for_head(examples, model.classes, model.num_classes)
        share = loader.Share(jax.process_index(), jax.process_count())
        reader = Reader(examples.fetch, model.preprocessing)
        evaluation = Evaluation(
            model, Classification(), examples, reader, share, how.batch_size, how.precision
        )
        devices.keep_freed_memory()
        metrics = evaluation(devices.replicate(model.variables))
    assert metrics
    return metrics | {"skipped": len(examples) - metrics["count"]}


def predict(
    source: Model | files.Location, images: Any, *, quiet: bool = False, **options: Any
) -> list[dict[str, Any]]:
    """The most likely class of each image. Unreadable files among others are named and skipped.

    Args:
        source: a model or any SOURCE.
        images: a file, a folder, a uint8 array, a Pillow image, or a list of those.
        quiet: print no progress or notices.
        **options: `batch_size`, `precision`, and hints as for `load`.

    Returns:
        For each image, its path (for an array, its index) as `image`, its `label` and that one's `probability`.
    """
    with console.quiet(quiet), hosts.explaining_failures():
        items = list(_expanded(images))
        model, how = _classifier(source, options)
        predictions = []
        size = min(how.batch_size, len(items))
        with console.progress("Predicting", len(items)) as show:
            for names, pixels in _batches(items, model, size):
                padded = np.pad(np.stack(pixels), ((0, size - len(pixels)), (0, 0), (0, 0), (0, 0)))
                logits = np.asarray(model(model.preprocessing.normalize(padded), how.precision), np.float64)
                for name, row in zip(names, logits, strict=False):
                    if not np.isfinite(row).all():
                        raise JaxresError(
                            f"The logits for {name} are not finite. Check the weights, --std and --precision."
                        )
                    label = model.classes[row.argmax()] if model.classes else str(row.argmax())
                    probability = float(1 / np.exp(row - row.max()).sum())
                    predictions.append({"image": name, "label": label, "probability": probability})
                show(len(predictions), "")
        if len(predictions) < len(items):
            console.say(f"Skipped {len(items) - len(predictions):,} of {len(items):,} images.")
    return predictions


def _say_if_trained_on(source: Model | files.Location, examples: Examples) -> None:
    if isinstance(source, Model):
        return
    path = files.locate(source)
    run = RunFolder(path.parent if path.name in ("best", "last") else path)
    with contextlib.suppress(JaxresError):
        if run.exists() and run.about().get("trained_on") == files.real(files.Path(examples.origin)):
            console.say(
                f"The run was trained on {examples.origin}, so this is no measure of how it does on new images."
            )


def _classifier(source: Model | files.Location, options: dict[str, Any]) -> tuple[Model, Inference]:
    settings.refuse_unknown(options, Inference, Hints)
    how, model = Inference.of(options), models.checked(models.as_model(source, Hints.of(options)))
    if not model.num_classes:
        raise JaxresError("The model is a backbone, without a head. Give it one with `jaxres finetune`.")
    return model, how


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
            yield from (str(path / name) for name in names)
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

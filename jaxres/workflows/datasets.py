"""Resolving DATA into the sets to train and score on, and checking them before the work starts."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import psutil

from jaxres import console
from jaxres.data import examples as sets
from jaxres.data import labels, loader, sources
from jaxres.data.examples import Examples
from jaxres.data.loader import Batch
from jaxres.data.masks import Masked
from jaxres.data.reader import Reader
from jaxres.data.streams import Stream
from jaxres.errors import JaxresError, some
from jaxres.model import Model, names_of
from jaxres.settings import Layout
from jaxres.training import hosts, identity
from jaxres.training.config import Validation

_MOST_CHECKED = 20_000
_SAMPLED = 100
_HELD_OUT_BATCHES = 20
Sets = tuple[Examples | Stream, Examples | list[Batch]]
"""What is trained on, and what is scored."""


@dataclasses.dataclass(frozen=True)
class Checked:
    """A set without the images that were found broken.

    Attributes:
        digest: covers the names, the labels and the contents of the files that were read.
        short_side: the median over those images.
    """

    examples: Examples
    digest: str
    short_side: float


def for_scoring(data: Any, layout: Layout | None = None, known: Collection[str] = ()) -> Examples | Stream:
    """The data's validation part, or else its test or training part; all of it if it has no parts."""
    parts = sources.open_data(data, layout or Layout(), known)
    if isinstance(parts, Stream):
        return parts
    split = next(name for name in ("val", "test", "train", "") if name in parts)
    examples = parts[split]()
    if split:
        console.say(f"Scoring on {examples.origin}.")
    return examples.with_label_rows() if layout and layout.multi_label else examples


def for_training(
    data: Any, validation: Validation, seed: int, layout: Layout | None = None
) -> tuple[Examples | Stream, Examples | list[Batch]]:
    """The training and the validation set, with the same classes. A test part is never used."""
    if validation.holdout and validation.val is not None:
        raise JaxresError("--val and --holdout both name a validation set. Leave one out.")
    layout = layout or Layout()
    parts = sources.open_data(data, layout)
    if isinstance(parts, Stream):
        return parts, _named(validation, layout, parts) or _first_batches(parts)
    if not {"train", ""} & parts.keys():
        raise JaxresError(
            f"{os.fspath(data)} has {some(list(parts))} but no train part. Add one, or name the part to train on."
        )
    train = _with_classes((parts.get("train") or parts[""])())
    train = train.with_label_rows() if layout.multi_label else train
    val = _named(validation, layout, train) or ("val" in parts and not validation.holdout and parts["val"]())
    if val and isinstance(val, Masked) != isinstance(train, Masked):
        raise JaxresError("Only one of the data and --val has masks. Label both in one way.")
    if isinstance(val, Masked) and labels.are_indices(val.classes):  # It need not have its own classes.txt.
        return train, val.numbered(train.classes)
    if isinstance(val, Examples):
        val = val.with_label_rows() if train.multi_label else val
        return train, labels.by_name(val, train.classes, "the training set")
    if val:
        return train, val

    chosen = sets.held_out(train.labels, validation.holdout, seed)
    if not chosen.any():
        console.say(
            "No class has an image to spare, so the validation figures are those of the training images."
        )
        return train, train
    console.say(
        f"Holding out {chosen.sum():,} of the {len(train):,} images for validation, the same share of each class "
        f"(seed {seed}). To use other images, pass --val."
    )
    return train.take(~chosen), train.take(chosen)


def for_model(found: Examples, model: Model) -> Examples:
    """The examples with the class numbers of the model's head."""
    if isinstance(found, Masked) != model.segments:
        kinds = ("a class for each image", "a class for each pixel")
        raise JaxresError(
            f"{found.origin} has {kinds[not model.segments]}, and the model gives {kinds[model.segments]}. "
            "Use data of the model's kind."
        )
    if isinstance(found, Masked) and labels.are_indices(found.classes):
        return found.numbered(names_of(model))
    return labels.for_head(
        found.with_label_rows() if model.multi_label else found, model.classes, model.num_classes
    )


def _with_classes(train: Examples) -> Examples:
    classes = train.present()
    if isinstance(train, Masked) and np.count_nonzero(train.counts()) < 2:
        raise JaxresError(
            f"The masks of {train.origin} have only one class, as 255 marks pixels to ignore. If it is your "
            "foreground, save it as 1."
        )
    if len(classes) < (1 if train.multi_label else 2):
        inner = train.names[0].split("/")
        nested = f" If they are one level down, give {train.origin}/{inner[0]}." if len(inner) > 2 else ""
        fix = (
            "Check its labels."
            if train.declared
            else f"Put each class's images in a folder of its own.{nested}"
        )
        raise JaxresError(
            f"{train.origin} has only one class with images, '{some(classes)}', and a classifier needs "
            f"two or more. {fix}"
        )
    if train.declared:
        return train
    if empty := sorted(set(train.classes) - set(classes)):
        console.say(f"Ignoring folders without images in {train.origin}: {some(empty)}.")
    return labels.by_name(train, classes, train.origin)


def _named(validation: Validation, layout: Layout, train: Examples | Stream) -> Examples | list[Batch] | None:
    """What `--val` names. Batches are kept in memory, as they are needed many times."""
    if validation.val is None:
        return None
    changes = {"root": validation.val_root or layout.root, "multi_label": train.multi_label}
    val = for_scoring(validation.val, layout.model_copy(update=changes), getattr(train, "classes", ()))
    if val.multi_label != train.multi_label:
        raise JaxresError(
            "Only one of the data and --val gives an image several classes. Label both in one way."
        )
    if isinstance(val, Examples):
        return val
    kept, room = [], psutil.virtual_memory().available // 2
    for batch in val.once():
        kept.append(batch)
        if (room := room - batch["image"].nbytes) < 0:
            raise JaxresError(
                "The validation batches do not fit in memory, or never end. Give fewer, or an indexable set."
            )
    return kept


def _first_batches(stream: Stream) -> list[Batch]:
    if jax.process_count() > 1:
        raise JaxresError("Each host has its own batches, so none can be held out. Give all the same val=.")
    if stream.varies():
        raise JaxresError(
            "The batches differ from one pass to the next, so held-out images would be trained on later. "
            "Pass val=, or give the loader's data set in its place."
        )
    count = min(_HELD_OUT_BATCHES, stream.length // 5) if stream.length else 1
    if not count:
        console.say(
            "There is no batch to spare, so the validation figures are those of the first training batch."
        )
        return [stream.first]
    console.say(
        f"Holding out the first {count} of the batches for validation. To use other images, pass val=."
    )
    return stream.hold_out(count)


def check_classes(listed: Examples, readable: Examples) -> None:
    """Names the training classes that lost all of their images, and refuses a set that has only one left."""
    if lost := sorted(set(listed.present()) - set(readable.present())):
        problem = f"No image of {some(lost)} in {listed.origin} can be read"
        if len(readable.present()) < 2:
            raise JaxresError(f"{problem}, which leaves one class. Copy the images again.")
        console.say(f"{problem}, so the model learns nothing about {'it' if len(lost) == 1 else 'them'}.")


def check(examples: Examples, reader: Reader, share: loader.Share) -> Checked:
    """Reads every image once, which also fills the cache; of a very large set, only a sample.

    Each host reads its own part. A broken image that was not in the sample is skipped when it is met.
    """
    sample = range(0, len(examples), 1 if len(examples) <= _MOST_CHECKED else len(examples) // _SAMPLED)
    own, rows = sample[share.host :: share.hosts], []
    with console.progress("Reading", len(own)) as show:
        for row in loader.parallel(lambda i: (i, *reader.inspect(examples.names[i])[1:]), own, share.workers):
            rows.append(row)
            show(len(rows), "")
    reader.report()
    table = np.concatenate(hosts.gather(np.array(rows, np.int64).reshape(-1, 3)))
    index, checksums, sides = table[table[:, 0].argsort()].T
    if not sides.any():
        why = "".join(f" ({name}: {reason})" for name, reason in list(reader.broken.items())[:1])
        raise JaxresError(f"None of the images in {examples.origin} can be read{why}. Copy them again.")
    good = np.ones(len(examples), bool)
    good[index[sides == 0]] = False
    kept = examples if good.all() else examples.take(good)
    digest = identity.digest(
        ["\n".join(kept.classes), "\n".join(kept.names), kept.labels, checksums[sides > 0]]
    )
    return Checked(kept, digest, float(np.median(sides[sides > 0])))


def numbered(sets: Sets, model: Model) -> Sets:
    """The sets with the class numbers of the model's head."""
    train, val = sets
    if isinstance(train, Examples):
        train = for_model(train, model)
    if isinstance(val, Examples):
        with console.quiet(isinstance(train, Examples)):
            val = for_model(val, model)
    return train, val

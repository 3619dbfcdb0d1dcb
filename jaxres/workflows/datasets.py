"""Resolving DATA into the sets to train and score on, and checking them before the work starts."""

import dataclasses

import numpy as np

from jaxres import console, files
from jaxres.data import examples as sets
from jaxres.data import folders, labels, loader
from jaxres.data.examples import Examples
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError, some
from jaxres.training import hosts, identity
from jaxres.training.config import Validation

_MOST_CHECKED = 20_000
_SAMPLED = 500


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


def for_scoring(data: files.Location) -> Examples:
    """The folder's validation part, or else its test or training part; the folder itself if it has none."""
    root = folders.existing(data)
    parts = folders.splits(root)
    folder = next((parts[name] for name in ("val", "test", "train") if name in parts), root)
    if parts:
        console.say(f"Scoring on {folder}.")
    return folders.read(folder)


def for_training(data: files.Location, validation: Validation, seed: int) -> tuple[Examples, Examples]:
    """The training and the validation set, with the same classes. A `test` folder is never used."""
    root = folders.existing(data)
    parts = folders.splits(root)
    if parts and "train" not in parts:
        raise JaxresError(
            f"{root} has {some([part.name for part in parts.values()])} but no train folder. "
            "Add one, or name the folder that holds the classes."
        )
    train = folders.read(parts.get("train", root))
    if parts and (beside := folders.beside(root, parts)):
        console.say(f"Ignoring the folders beside {parts['train']}: {some(beside)}.")
    classes = train.present()
    if len(classes) < 2:
        inner = train.names[0].split("/")
        nested = f" If they are one level down, give {train.origin}/{inner[0]}." if len(inner) > 2 else ""
        raise JaxresError(
            f"{train.origin} has only one class with images, '{classes[0]}', and a classifier needs two or more. "
            f"Put each class's images in a folder of its own.{nested}"
        )
    if empty := sorted(set(train.classes) - set(classes)):
        console.say(f"Ignoring folders without images in {train.origin}: {some(empty)}.")
    train = labels.by_name(train, classes, train.origin)
    if validation.holdout and validation.val:
        raise JaxresError("--val and --holdout both name a validation set. Leave one out.")
    if validation.val or ("val" in parts and not validation.holdout):
        val = for_scoring(validation.val) if validation.val else folders.read(parts["val"])
        return train, labels.by_name(val, classes, "the training set")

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
        raise JaxresError(f"None of the images in {examples.origin} can be read. Copy them again.")
    good = np.ones(len(examples), bool)
    good[index[sides == 0]] = False
    kept = examples.take(good)
    digest = identity.digest(
        ["\n".join(kept.classes), "\n".join(kept.names), kept.labels, checksums[sides > 0]]
    )
    return Checked(kept, digest, float(np.median(sides[sides > 0])))

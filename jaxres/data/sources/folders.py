"""Data as `class/image` folders, alone or under `train` and `val`."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from jaxres import console, files
from jaxres.data import images
from jaxres.data.sources.classified import Classified
from jaxres.errors import JaxresError, brief, some, suggestion
from jaxres.surgery import classes as class_names

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_LAYOUT = "Put each class's images in a folder of its own, such as photos/cats/1.jpg and photos/dogs/2.jpg."


@dataclasses.dataclass
class Listing:
    """The images under a folder, and its other files, by their names relative to it."""

    images: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)
    folders: list[str] = dataclasses.field(default_factory=list)


def existing(location: files.Location) -> files.Path:
    """The folder or the list that a user named."""
    path = files.locate(location)
    if images.is_named(path.name) and path.exists() and not path.is_dir():
        raise JaxresError(f"{path} is a file, not a folder of images. {_LAYOUT}")
    if path.exists():
        return path
    beside = [str(child) for child in files.children(path.parent)] if path.parent.is_dir() else []
    raise JaxresError(f"{path} does not exist.{suggestion(str(path), beside)} Check the path.")


def splits(root: files.Path) -> dict[str, files.Path]:
    """The folder's "train", "val" and "test" parts. It has none if its folders are classes."""
    found = named_splits(root)
    # A class may be called "train" too, but then it holds images where a split holds folders.
    return found if any(_holds_classes(folder) for folder in found.values()) else {}


def named_splits(root: files.Path) -> dict[str, files.Path]:
    """The folders that have a split's name."""
    names, found = tidy_names(root), {}
    for split, spellings in SPLITS.items():
        named = [root / name for name in names if name.casefold() in spellings and (root / name).is_dir()]
        if len(named) > 1:
            raise JaxresError(
                f"{root} has both {named[0].name} and {named[1].name}. Rename one, or name the folders "
                "that you mean: the training one as DATA, and the other with --val."
            )
        if named:
            found[split] = named[0]
    return found


def beside(root: files.Path, parts: dict[str, files.Path]) -> list[str]:
    """The names of the folders that are none of these splits."""
    return [name for name in tidy_names(root) if (root / name).is_dir() and root / name not in parts.values()]


def read(folder: files.Path) -> Classified:
    """The images of `class/image` folders, at any depth within each class."""
    found = listing(folder)
    names = [name for name in found.images if "/" in name]
    if not names:
        what = "has images but no class folders" if found.images else "holds no images"
        only = f", only other files ({some(found.others, 3)})" if found.others and not found.images else ""
        raise JaxresError(f"{folder} {what}{only}. {_LAYOUT}")
    _refuse_splits_as_classes(folder, found)
    for name in found.others:
        if "/" not in name and not (folder / name).exists():
            raise JaxresError(f"{folder / name} is a link to nothing. Mount its target, or remove it.")
    if loose := [name for name in found.images if "/" not in name]:
        console.say(
            f"Ignoring {len(loose)} images in {folder} that are in no class folder: {some(loose, 3)}."
        )
    if others := [name for name in found.others if "/" in name]:
        console.say(f"Ignoring {len(others)} files in {folder} that are not images: {some(others, 3)}.")
    spelling = {name: unicodedata.normalize("NFC", name) for name in found.folders if "/" not in name}
    classes = class_names.in_order(list(set(spelling.values())))
    places = {name: index for index, name in enumerate(classes)}
    labels = np.array([places[spelling[name.partition("/")[0]]] for name in names], np.int32)
    return Classified(str(folder), names, lambda name: images.read_bytes(folder / name), labels, classes)


def listing(folder: files.Path) -> Listing:
    """Everything under a folder, in sorted order, without clutter."""
    found = Listing()
    pending: list[tuple[str, Iterator[str], str]] = [("", iter(tidy_names(folder)), files.real(folder))]
    while pending:
        prefix, names, _ = pending[-1]
        name = next(names, None)
        if name is None:
            pending.pop()
        # Below the top, a name settles it: a million calls to the file system would take minutes.
        elif images.is_named(name) and (prefix or not (folder / name).is_dir()):
            found.images.append(prefix + name)
        elif not (child := folder / (prefix + name)).is_dir():
            found.others.append(prefix + name)
        # A link may lead back up.
        elif (real := files.real(child)) not in [above for _, _, above in pending]:
            found.folders.append(prefix + name)
            pending.append((f"{prefix}{name}/", iter(tidy_names(child)), real))
    return found


def _kinds(name: str) -> set[str]:
    words = re.findall("[a-z]+", name.casefold())
    return {split for split, spellings in SPLITS.items() if set(words).intersection(spellings)}


def are_splits(names: list[str]) -> bool:
    """Whether some folders' names speak of training and others of validation or tests."""
    met = set().union(*map(_kinds, names))
    return "train" in met and len(met) > 1


def _refuse_splits_as_classes(folder: files.Path, found: Listing) -> None:
    """Refuses layouts such as `seg_train/cats` beside `seg_test/cats`, and `cats/train` beside `cats/test`."""
    levels = [name.split("/") for name in found.folders]
    tops = [parts[0] for parts in levels if len(parts) == 1]
    nested = sorted({parts[0] for parts in levels if len(parts) > 1})
    inner = sorted({parts[1] for parts in levels if len(parts) == 2})
    if are_splits(nested) or (are_splits(tops) and all(map(_kinds, tops))):
        raise JaxresError(
            f"The folders of {folder} ({some(tops)}) look like splits, not classes. Give the training one as "
            f"DATA, and the validation one with --val. {_LAYOUT}"
        )
    if are_splits(inner) and all(map(_kinds, inner)):
        raise JaxresError(
            f"The classes of {folder} hold {some(inner)}, which would be mixed. Put the splits first, as in "
            "photos/train/cats/1.jpg and photos/val/cats/2.jpg."
        )


def tidy_names(folder: files.Path) -> list[str]:
    """A folder's entries in sorted order, without clutter."""
    try:
        return files.tidy(files.names(folder))
    except OSError as error:
        raise JaxresError(
            f"Cannot list {folder}: {error.strerror or brief(error)}. Check its permissions."
        ) from error


def _holds_classes(folder: files.Path) -> bool:
    """Whether it has more in its folders than beside them."""
    names = tidy_names(folder)
    loose = sum(map(images.is_named, names))
    inner = (folder / name for name in names if not images.is_named(name))
    return any(len(tidy_names(child)) > loose for child in inner if child.is_dir())

"""Data as a list of files with their labels."""

import collections
import concurrent.futures
import dataclasses
import functools
import os
import posixpath
import unicodedata
from collections.abc import Callable

import numpy as np

from jaxres import console, files
from jaxres.data import images
from jaxres.data.dataset import Dataset
from jaxres.data.sources import cells, mask_layouts, tables
from jaxres.data.sources.classified import Classified, label_rows
from jaxres.data.sources.columns import Column, Parser
from jaxres.errors import JaxresError, some
from jaxres.settings import DataOptions

_MOST_NAMED = 20
_LISTING_THREADS = 32


def read(path: files.Path, options: DataOptions, parser: Parser) -> dict[str, Dataset]:
    """The listed images by split, or under "" if the list has no such column."""
    table = _without_unlabelled_tests(path, tables.read(path, options, parser))
    root = _root(path, table.paths, options.root)
    names = _existing(root, table.paths)
    if missing := [index for index, name in enumerate(names) if not name]:
        _report_missing(path, table, root, missing, options.skip_missing and len(missing) < len(names))
    table = dataclasses.replace(table, paths=names)
    table = table.take(list(map(bool, names))) if missing else table

    def fetch(name: str) -> bytes:
        return images.read_bytes(_joined(root, name))

    if any(map(_are_files, table.labels.values())):
        if len(table.labels) > 1:
            raise JaxresError(
                f"Masks cannot be one of several heads. Name one column of {path} with --label-column."
            )
        return _pairs(path, table, root, fetch, options.skip_missing)
    # Where an image has a line for each of its classes, a space is part of a class's name.
    spaced = False if parser.are_flags and len(set(table.paths)) < len(table.paths) else table.plural or None
    columns = [Column(name, own, table.lines, spaced=spaced) for name, own in table.labels.items()]
    listed = parser.parse(Dataset(str(path), table.paths, fetch), columns)
    if not table.splits:
        return {"": _merged(listed)}
    splits = np.array(table.splits)
    return {
        split: _merged(dataclasses.replace(listed.take(splits == split), origin=f"{path} ({split})"))
        for split in sorted(set(table.splits))
    }


def _are_files(column: list[cells.Cell]) -> bool:
    return all(isinstance(cell, str) and images.is_named(cell) for cell in column) and bool(column)


def _pairs(
    path: files.Path, table: tables.Table, root: files.Path, fetch: Callable[[str], bytes], skip: bool
) -> dict[str, Dataset]:
    """A list whose labels are the files of masks."""
    masks = _existing(root, listed := list(map(str, *table.labels.values())))
    if missing := [index for index, name in enumerate(masks) if not name]:
        _report_missing(path, dataclasses.replace(table, paths=listed), root, missing, skip and any(masks))
    parts: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, mask, split in zip(table.paths, masks, table.splits or [""] * len(masks), strict=True):
        if mask:
            parts[split][name] = mask
    return {
        split: mask_layouts.paired(f"{path} ({split})" if split else str(path), path.parent, pairs, fetch)
        for split, pairs in parts.items()
    }


def _merged(listed: Dataset) -> Dataset:
    """Multi-label data may give each of an image's classes on a line of its own."""
    if not isinstance(listed, Classified) or len(set(listed.names)) == len(listed):
        return listed
    members: dict[str, set[int]] = collections.defaultdict(set)
    for name, row in zip(listed.names, listed.with_label_rows().labels.tolist(), strict=True):
        members[name].update(label for label in row if label >= 0)
    if listed.kind == "multi_label":
        return dataclasses.replace(listed, names=list(members), labels=label_rows(list(members.values())))
    if torn := [name for name, own in members.items() if len(own) > 1]:
        console.say(
            f"{listed.origin} lists {some(torn, 3)} under more than one class, and each line counts as an image. "
            "If an image may have several classes, pass --multi-label."
        )
    return listed


def _without_unlabelled_tests(path: files.Path, table: tables.Table) -> tables.Table:
    """A competition's table lists its test images without their labels."""
    tests = [row for row, split in enumerate(table.splits) if split == "test"]
    labelled = any(not cells.is_blank(own[row]) for own in table.labels.values() for row in tests)
    if not 0 < len(tests) < len(table.paths) or labelled:
        return table
    console.say(f"Ignoring the {len(tests):,} test images of {path}, which have no labels.")
    return table.take([split != "test" for split in table.splits])


def _root(path: files.Path, listed: list[str], given: str | None) -> files.Path:
    """The folder that was given, or else the usual place in which most of the first files are."""
    if given:
        if not files.locate(given).is_dir():
            raise JaxresError(
                f"--root {given} is not a folder. Name the folder that the paths in {path} start from."
            )
        return files.locate(given)
    usual = (path.parent, path.parent / path.stem, path.parent / "images", files.Path("."))
    sample = listed[:5] + listed[-5:]
    return max(usual, key=lambda root: sum(map(bool, _existing(root, sample))))


def _joined(root: files.Path, name: str) -> files.Path:
    return files.locate(name) if "://" in name or name.startswith("~/") else root / name


def _existing(root: files.Path, listed: list[str]) -> list[str]:
    """Each entry's file, or "". Folders are listed once each: asking for a million files takes minutes."""
    found = [name.replace("\\", "/") for name in listed] if "\\" in "".join(listed) else listed
    wanted, remote, start = collections.defaultdict(list), files.is_remote(root), str(root)
    for name in found:
        head, slash, tail = name.rpartition("/")
        wanted[head + slash].append(tail)

    def contents(folder: str) -> list[str]:
        try:
            if remote or "://" in folder or folder.startswith("~/"):
                return files.names(_joined(root, folder))
            return os.listdir(os.path.join(start, folder))
        except (OSError, ValueError):
            return []

    absent: set[str] = set()
    with concurrent.futures.ThreadPoolExecutor(_LISTING_THREADS) as threads:
        for folder, names in zip(wanted, (threads.map if remote else map)(contents, wanted), strict=True):
            absent.update(folder + tail for tail in set(wanted[folder]).difference(names))
    spellings = functools.cache(lambda folder: _by_other_spellings(contents(folder)))

    def other(name: str) -> str:
        folder = name[: name.rfind("/") + 1]
        match = spellings(folder).get(_folded(name[len(folder) :]))
        return folder + match if match else ""

    return [other(name) if name in absent else name for name in found] if absent else found


def _by_other_spellings(names: list[str]) -> dict[str, str]:
    """The images under their names in another case, and without their suffix, where that leaves no doubt."""
    spellings = collections.defaultdict(list)
    for name in filter(images.is_named, names):
        for spelling in (name, posixpath.splitext(name)[0]):
            spellings[_folded(spelling)].append(name)
    return {spelling: same[0] for spelling, same in spellings.items() if len(same) == 1}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _report_missing(
    path: files.Path, table: tables.Table, root: files.Path, missing: list[int], skip: bool
) -> None:
    named = ", ".join(f"line {table.lines[i]}: {table.paths[i] or '(empty)'}" for i in missing[:_MOST_NAMED])
    more = f", and {len(missing) - _MOST_NAMED:,} more" * (len(missing) > _MOST_NAMED)
    problem = f"{len(missing):,} of the {len(table.lines):,} files in {path} are missing from {root}: {named}{more}."
    if not skip:
        rest = ", or pass --skip-missing to leave them out" * (len(missing) < len(table.lines))
        raise JaxresError(
            f"{problem} Give the folder that the paths start from with --root (or --val-root){rest}."
        )
    console.say(f"{problem} They are left out.")

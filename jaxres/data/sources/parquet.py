"""Parquet files, which may hold the images themselves and the class names, as Hugging Face's do."""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxres import files
from jaxres.data import images
from jaxres.data.dataset import Dataset
from jaxres.data.sources import lists, parts, records, roles, table
from jaxres.data.sources.columns import Parser
from jaxres.data.sources.locating import Finder
from jaxres.errors import JaxresError, brief, some
from jaxres.settings import DataOptions

SUFFIX = ".parquet"
_ROWS_AT_ONCE = 64


def read(origin: files.Path, names: list[str], options: DataOptions, parser: Parser) -> dict[str, Dataset]:
    """The images by split, of these files under a folder; or, without any names, of the file `origin`."""
    paths = {name: origin / name for name in names} or {origin.name: origin}
    with _opened(next(iter(paths.values()))) as file:
        image = _image_column(origin, file.schema_arrow, options)
    found = [as_table(path, name, image) for name, path in paths.items()]
    joined = table.joined(str(origin), found, _splits(origin, names))
    if not joined.lines:
        raise JaxresError(f"{origin} has no rows. Copy it again.")
    if image is None:
        return lists.of_table(joined, Finder(next(iter(paths.values())), options.root), options, parser)
    entries = roles.entries(joined, joined.header.index(image), None, options, parser)
    return lists.labelled(str(origin), entries, _Spool(paths, image).fetch, parser)


def as_table(path: files.Path, name: str = "", image: str | None = None) -> table.Table:
    """A file's plain columns. In place of the images of the column `image` stand `name` and the row's number."""
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        columns = file.read([field.name for field in schema if not _holds_bytes(field.type)]).to_pydict()
    stated = {
        key: names for key, names in _class_names(path, schema.metadata or {}).items() if key in columns
    }
    for key, names in stated.items():
        columns[key] = [_numbers(path, key, value, len(names)) for value in columns[key]]
    columns = {
        key: own for key, own in columns.items() if not key.startswith("__index_level_")
    }  # pandas' index.
    if image is not None:
        if image not in schema.names:
            raise JaxresError(f"{path} lacks the column {image} of the other files. Move it away from them.")
        columns = {image: [f"{name}#{row}" for row in range(count)], **columns}
    found = records.as_table(str(path), columns, range(1, count + 1))
    return dataclasses.replace(found, classes={found.header.index(key): own for key, own in stated.items()})


@contextlib.contextmanager
def _opened(path: files.Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise JaxresError(
            f"Cannot read {path} as Parquet ({brief(error)}). Copy it again; in a git checkout, run `git lfs pull`."
        ) from error


def _holds_bytes(kind: Any) -> bool:
    """Whether a column holds files' contents, alone or beside their paths."""
    return str(kind).endswith("binary") or bool(re.match(r"struct<.*\bbytes: \w*binary", str(kind)))


def _image_column(origin: files.Path, schema: Any, options: DataOptions) -> str | None:
    found = [field.name for field in schema if _holds_bytes(field.type)]
    if options.path_column in schema.names:
        return options.path_column if options.path_column in found else None
    if len(found) > 1 or (found and options.path_column):
        raise JaxresError(
            f"{origin} has images in {some(found)}. Name one of those with --path-column. Masks are not read from "
            "Parquet: save them as files, in masks/ beside images/."
        )
    return found[0] if found else None


def _class_names(path: files.Path, metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """For each column of class numbers, or of lists of them, the names in Hugging Face's metadata."""
    try:
        features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        inner = {
            key: own[0] if isinstance(own, list) else own.get("feature", own) for key, own in features.items()
        }
        return {
            key: list(map(str, own["names"]))
            for key, own in inner.items()
            if isinstance(own, dict) and own.get("_type") == "ClassLabel" and own.get("names")
        }
    except (ValueError, AttributeError, TypeError, IndexError) as error:
        raise JaxresError(
            f"The class names in {path} cannot be read ({brief(error)}). Copy it again."
        ) from error


def _numbers(path: files.Path, column: str, value: Any, count: int) -> Any:
    """A class's number, or several. -1 stands for no label."""
    if value is None or value == -1:
        return None
    if any(own not in range(count) for own in (value if isinstance(value, list) else [value])):
        raise JaxresError(
            f"{path} names {count} classes for {column}, but has the label {value}. Correct it."
        )
    return list(map(str, value)) if isinstance(value, list) else value


def _splits(origin: files.Path, names: list[str]) -> list[str] | None:
    """Each file's part, from a path such as data/train-00000-of-00002.parquet or default/test/0000.parquet."""
    found = [[word for word in re.split(r"[\W_]+", name) if parts.is_named(word)] for name in names]
    subsets = sorted(
        {"/".join(own for own in name.split("/")[:-1] if not parts.is_named(own)) for name in names}
    )
    if len(subsets) > 1:
        raise JaxresError(
            f"{origin} has Parquet files in {some([own or '.' for own in subsets])}. Name one folder."
        )
    shapes = {re.sub(r"\d+|-[0-9a-f]{16}", "", name) for name in names}
    if not any(found) and len(shapes) < 2:
        return None
    if unknown := [name for name, own in zip(names, found, strict=True) if len(set(own)) != 1]:
        raise JaxresError(
            f"It is not clear which part of {origin} is in {some(unknown, 3)}. Start each file's name with train, "
            "val or test, or move those files away."
        )
    return [own[0] for own in found]


class _Spool:
    """Gives the images in any order.

    Parquet can only be read a group of rows at a time, so each group is copied to a temporary file when one of its
    images is first needed.
    """

    def __init__(self, paths: Mapping[str, files.Path], column: str) -> None:
        self._paths, self._column, self._lock = paths, column, threading.Lock()
        self._file = tempfile.TemporaryFile(prefix="jaxres-")  # noqa: SIM115
        self._spans: dict[str, np.ndarray] = {}
        weakref.finalize(self, self._file.close)

    def fetch(self, name: str) -> bytes:
        shard, _, row = name.rpartition("#")
        with self._lock:
            if shard not in self._spans or self._spans[shard][int(row), 0] < 0:
                self._copy(shard, int(row))
            start, length = self._spans[shard][int(row)].tolist()
        if not length:
            raise images.BadImageError(name, "its row holds no bytes")
        return os.pread(self._file.fileno(), length, start)

    def _copy(self, shard: str, row: int) -> None:
        with _opened(self._paths[shard]) as file:
            starts = np.cumsum(
                [0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))]
            )
            group = int(np.searchsorted(starts, row, "right")) - 1
            spans = []
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [self._column], use_threads=False):
                with files.writing(files.Path(tempfile.gettempdir())):
                    for value in batch.column(0).to_pylist():
                        data = value["bytes"] if isinstance(value, dict) else value
                        spans.append((self._file.tell(), self._file.write(data or b"")))
                    self._file.flush()
        if shard not in self._spans:
            self._spans[shard] = np.full((starts[-1], 2), -1)
        self._spans[shard][starts[group] : starts[group + 1]] = spans

"""Checkpoints that the hub's libraries split into files, with a JSON index of which tensor is where."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxres import files
from jaxres.errors import JaxresError, some
from jaxres.formats.common.reading import Probe, TensorFile

INDEX = ".index.json"


def is_index(probe: Probe, suffix: str) -> bool:
    """Whether a file is the index of shards whose names end in `suffix`."""
    if not probe.start.lstrip().startswith(b"{") or b"\0" in probe.start[:8]:
        return False
    named = probe.path.name.endswith(suffix + INDEX)
    return named or (b'"weight_map"' in probe.start and f'{suffix}"'.encode() in probe.start)


def indexes(path: files.Path, suffix: str) -> list[files.Path]:
    """The indexes in a folder, or those that list a file."""
    if path.is_dir():
        return [child for child in files.children(path) if child.name.endswith(suffix + INDEX)]
    if not (path.name.endswith(suffix) and path.exists()):
        return []
    return [
        index for index in indexes(path.parent, suffix) if f'"{path.name}"'.encode() in index.read_bytes()
    ]


def listed(path: files.Path, suffix: str) -> list[files.Path]:
    """The shards of an index; none for another file."""
    if not is_index(Probe.of(path), suffix):
        return []
    found = [path.parent / name for name in names(path)]
    if lacking := [shard.name for shard in found if not shard.exists()]:
        raise JaxresError(f"{path} lists {some(lacking)}, missing from its folder. Download all the shards.")
    return found


def names(index: files.Path) -> list[str]:
    """The file names of an index's shards."""
    return sorted(set(_places(index).values()))


def read(path: files.Path, suffix: str, read_file: Callable[[files.Path], TensorFile]) -> TensorFile:
    """Reads one file, or all the shards of an index as one."""
    shards = {shard.name: read_file(shard) for shard in listed(path, suffix)}
    if not shards:
        return read_file(path)
    places = _places(path)
    if lacking := [name for name, shard in places.items() if name not in shards[shard].entries]:
        raise JaxresError(
            f"The shards of {path} lack {some(lacking, 3)}. Download the index and all its shards again."
        )
    entries = {name: shards[shard].entries[name] for name, shard in places.items()}
    return dataclasses.replace(next(iter(shards.values())), entries=entries)


def _places(index: files.Path) -> Mapping[str, str]:
    places = files.read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(map(_is_file_name, places.values())):
        raise JaxresError(
            f"The weight_map of {index} should give each tensor a file in the same folder. Download it again."
        )
    return places


def _is_file_name(name: Any) -> bool:
    plain = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\:")
    return plain and bool(name.strip(".")) and len(name.encode()) < 256

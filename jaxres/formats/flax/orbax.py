"""Orbax checkpoints that others wrote: an item, a step of several items, or a manager's folder of steps."""

import re

from jaxres import console, files
from jaxres.formats.common.reading import Probe, TensorFile

_STEP = re.compile(r"(?:.*_)?([0-9]+)")
_UNFINISHED = ".orbax-checkpoint-tmp"


def recognises(probe: Probe) -> bool:
    """An item's folder, or a step's."""
    return bool(_items(probe.path))


def entry_points(path: files.Path) -> list[files.Path]:
    """The folder itself, or a manager's newest whole step."""
    if _items(path):
        return [path]
    steps = {
        child: int(match[1])
        for child in (files.children(path) if path.is_dir() else ())
        if (match := _STEP.fullmatch(child.name)) and _items(child)
    }
    if not steps:
        return []
    newest = max(steps, key=steps.__getitem__)
    if len(steps) > 1:
        console.say(f"Taking {newest}, the newest of {len(steps)} steps. For another, name its folder.")
    return [newest]


def read(path: files.Path) -> TensorFile:
    """Lists the arrays under their keys joined with slashes, after the item's name if there are several."""
    from jaxres.checkpoint import foreign

    items = _items(path)
    entries = {
        f"{item.name}/{name}" if len(items) > 1 else name: entry
        for item in items
        for name, entry in foreign.open_item(item).items()
    }
    return TensorFile("orbax", entries, outputs_first=False)


def _is_item(folder: files.Path) -> bool:
    return folder.is_dir() and (folder / "_METADATA").exists()


def _items(folder: files.Path) -> list[files.Path]:
    if _UNFINISHED in folder.name or not folder.is_dir():
        return []
    if _is_item(folder):
        return [folder]
    children = [child for child in files.children(folder) if _UNFINISHED not in child.name]
    # Steps of older versions have no mark of their own, and are known by the manager's default item.
    if {"_CHECKPOINT_METADATA", "default"} & {child.name for child in children}:
        return [child for child in children if _is_item(child)]
    return []

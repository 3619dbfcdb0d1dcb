"""What the data loaders in fastai's exported Learner say of the classes and the input."""

from collections.abc import Iterator
from typing import Any

from jaxres.formats.torch import plain_data, tensors
from jaxres.formats.torch.pickles import Inert
from jaxres.formats.torch.plain_data import at

_MOST_OBJECTS, _MOST_STEPS = 100_000, 64


def stated(learner: Any) -> dict[str, Any]:
    """As `TensorFile.stated`, but with `classes` unchecked."""
    loaders = at(learner, "dls", "loaders")
    if not isinstance(loaders, list) or not loaders:
        return {}
    found: dict[str, Any] = {}
    for stage in ("after_item", "after_batch"):
        steps = at(loaders[-1], stage, "fs", "items")
        for step in steps[:_MOST_STEPS] if isinstance(steps, list) else ():
            found |= _of_transform(step) if isinstance(step, Inert) else {}
    for node in _objects(loaders[-1]):
        if node.name.endswith("Categorize"):
            vocabulary = at(node, "vocab", "items", "items") or at(node, "vocab")
            return found | {"classes": vocabulary} | ({"multi_label": True} if "Multi" in node.name else {})
    return found


def _of_transform(step: Inert) -> dict[str, Any]:
    kind, sides = step.name.rpartition(".")[2], at(step, "size")
    if kind == "IntToFloatTensor":
        return plain_data.scaling(0, at(step, "div"))
    if kind == "Normalize":
        return plain_data.scaling(_values(at(step, "mean")), _values(at(step, "std")), 255)
    size = plain_data.size(sides.args[0] if isinstance(sides, Inert) and sides.args else sides)
    # The transforms of single images keep their size as Pillow does, with the width first.
    is_of_images = kind in ("Resize", "RandomResizedCrop", "RandomCrop", "CropPad")
    return {"size": size[::-1] if is_of_images else size, "crop": 1.0} if size else {}


def _values(tensor: Any) -> list[float]:
    try:
        (entry,) = tensors.find(tensor, 4096, 4096).values()
        return list(entry.read().ravel()[:100].astype(float).round(6).tolist())
    except Exception:  # As in `streams.parsing`, damage raises all kinds.
        return []


def _objects(root: Any) -> Iterator[Inert]:
    pending, seen = [root], set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        node = pending.pop()
        if id(node) in seen or not isinstance(node, Inert | dict | list | tuple):
            continue
        seen.add(id(node))
        if isinstance(node, Inert):
            yield node
            pending.append(node.state)
        else:
            pending.extend(node.values() if isinstance(node, dict) else node)

"""Class names: their order, and finding one list's names in another."""

import unicodedata
from collections.abc import Sequence


def is_number(name: str) -> bool:
    """Whether a class name is only an index."""
    return name.isascii() and name.isdigit()


def in_order(names: Sequence[str]) -> list[str]:
    """Sorted as torchvision and Keras sort class folders, except that numbers go by value."""
    return sorted(names, key=lambda name: (int(name), name)) if all(map(is_number, names)) else sorted(names)


def find(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """The index in `known` of each name that is there once.

    An exact match comes first. After it, letter case, `_` for a space and Unicode composition (which
    differs between macOS and Linux) do not matter, and ImageNet's "tench, Tinca tinca" is also "tench".
    """
    found: dict[str, int] = {}
    for spelling in (str, _folded, lambda name: _folded(name.split(", ")[0])):
        if len(found) == len(names):
            break
        places: dict[str, list[int]] = {}
        for index, name in enumerate(known):
            places.setdefault(spelling(name), []).append(index)
        taken = set(found.values())
        for name in names:
            candidates = places.get(name if spelling is str else _folded(name), [])
            if name not in found and len(candidates) == 1 and candidates[0] not in taken:
                found[name] = candidates[0]
                taken.add(candidates[0])
    return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()

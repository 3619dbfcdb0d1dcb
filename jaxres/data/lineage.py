"""Which images a model has met: 64-bit keys that travel with it, and from which no image or name can be read.

A key is that of an image's contents or of its name, mixed with a digest of the role that it had.
"""

from collections.abc import Sequence

import numpy as np

from jaxres.data.hashes import digest

_NAMES_AT_ONCE = 16384
TRAINED, VALIDATED = "trained", "validated"
"""The roles of contents: they were trained on or are a copy of what was, or they chose the model."""
NAMED = "named"
"""The role of a training image's name, which still tells it after the set was converted."""
UNREAD = "unread"
"""The role of a name in a set too large to read, where nothing else tells the image."""


def of_names(names: Sequence[str]) -> np.ndarray:
    """A key for each name, which stays the same when the set moves."""
    if names and all(name.startswith("/") or "://" in name for name in (names[0], names[-1])):
        first, last = min(names), max(names)
        common = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
        start = first.rfind("/", 0, common) + 1
        names = [name[start:] for name in names]
    keys = np.zeros(len(names), np.uint64)
    for start in range(0, len(names), _NAMES_AT_ONCE):
        some = names[start : start + _NAMES_AT_ONCE]
        texts = np.array("\0".join(some).encode(errors="backslashreplace").split(b"\0"))
        words = texts.astype(f"S{-(-texts.itemsize // 8) * 8}").view("<u8").reshape(len(some), -1)
        own = keys[start : start + len(some)]
        for word in words.T:  # Padding is 0, and changes nothing.
            own[:] = np.where(word != 0, _mixed(own + word), own)
    return keys


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step, after which each bit depends on all."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    mixed: np.ndarray = values ^ values >> np.uint64(31)
    return mixed


def of_stems(names: Sequence[str]) -> np.ndarray:
    """As `of_names`, whatever the suffix."""
    return of_names([name.rpartition(".")[0] or name for name in names])


def having(role: str, keys: np.ndarray) -> np.ndarray:
    """What a lineage holds of these keys. One of 0 stands for none."""
    mixed: np.ndarray = keys[keys != 0] ^ np.uint64(digest(role.encode(errors="backslashreplace")))
    return mixed


def has(lineage: np.ndarray | None, role: str, keys: np.ndarray) -> np.ndarray:
    """For each key, whether the lineage holds it in this role."""
    found = np.zeros(len(keys), bool)
    if lineage is not None and len(lineage):
        wanted = having(role, keys)
        found[keys != 0] = lineage[np.searchsorted(lineage, wanted) % len(lineage)] == wanted
    return found


def unread_in(location: str) -> str:
    """As `UNREAD`, for the very set that was trained on. Another one may have the same names."""
    return f"{UNREAD} in {location}"

"""Which images a model has met: 64-bit keys that travel with it, and from which no image or name can be read.

A key is that of an image's contents, looks, group or name, mixed with a digest of the role that it had.
"""

from collections.abc import Sequence

import numpy as np

from jaxres.data.hashes import Hashes
from jaxres.data.images import digest

_NAMES_AT_ONCE = 16384
_LOWEST, _KEYS_OF_LOOKS, _BITS_A_KEY = 11, 16, 48
_MOST_SHARING, _LEAST_CONTRAST = 2, 24
TRAINED, VALIDATED = "trained", "validated"
"""The roles of an image: it was trained on or is a copy of what was, or it chose the model."""
GROUPED = "grouped"
"""The role of a training image's group."""
NAMED = "named"
"""The role of a training image's name, which still tells it after the set was converted."""
UNREAD = "unread"
"""The role of a name in a set too large to read, where nothing else tells the image."""


def of_images(hashes: Hashes, originals: np.ndarray) -> np.ndarray:
    """A row of keys for each image: its digest, and several of its looks, of which a near copy shares at least one.

    Each of those is a digest of some bits of the perceptual hash, which itself would show the image's outline. Looks
    give no keys if they are blank, or so common in the set that they tell nothing.
    """
    if not len(hashes.decoded):
        return hashes.digests[:, None]
    signs = np.unpackbits(hashes.looks["bits"], axis=1).reshape(-1, 16, 16)[:, :_LOWEST, :_LOWEST]
    signs, rng = signs.reshape(len(signs), -1), np.random.RandomState(0)
    near = np.zeros((len(signs), _KEYS_OF_LOOKS), np.uint64)
    for place in range(_KEYS_OF_LOOKS):
        chosen = np.packbits(signs[:, rng.permutation(signs.shape[1])[:_BITS_A_KEY]], axis=1)
        padded = np.pad(chosen, ((0, 0), (0, 8 - chosen.shape[1])), constant_values=place + 1)
        near[:, place] = _mixed(np.ascontiguousarray(padded).view("<u8")[:, 0])
    _, kinds = np.unique(near.ravel(), return_inverse=True)
    photos = np.unique(kinds * len(originals) + originals[hashes.decoded].repeat(_KEYS_OF_LOOKS))
    is_common = (np.bincount(photos // len(originals))[kinds] > _MOST_SHARING).reshape(near.shape).any(1)
    contrast = np.ptp(hashes.looks["thumbnail"].reshape(len(near), -1, 3), axis=1).max(1)
    keys = np.zeros((len(originals), 1 + _KEYS_OF_LOOKS), np.uint64)
    keys[:, 0] = hashes.digests
    keys[hashes.decoded, 1:] = np.where((is_common | (contrast < _LEAST_CONTRAST))[:, None], 0, near)
    return keys


def of_groups(groups: np.ndarray) -> np.ndarray:
    """A key for each image's group. A short number has none, since any other set may count its groups too."""
    names, places = np.unique(groups, return_inverse=True)
    telling = np.array(
        [bool(name) and not (name.isdecimal() and len(name) < 6) for name in names.tolist()], bool
    )
    keys: np.ndarray = (of_names(names.tolist()) * telling)[places]
    return keys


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
    """For each key or row of keys, whether the lineage holds any in this role."""
    found = np.zeros(keys.shape, bool)
    if lineage is not None and len(lineage):
        wanted = having(role, keys)
        found[keys != 0] = lineage[np.searchsorted(lineage, wanted) % len(lineage)] == wanted
    return found if found.ndim == 1 else np.asarray(found.any(1))


def unread_in(location: str) -> str:
    """As `UNREAD`, for the very set that was trained on. Another one may have the same names."""
    return f"{UNREAD} in {location}"

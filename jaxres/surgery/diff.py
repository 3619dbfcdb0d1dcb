"""What differs between two checkpoints."""

import collections
import dataclasses
import hashlib
from typing import Any

import numpy as np

from jaxres import paths, tables
from jaxres.errors import some
from jaxres.surgery import trees, wiring
from jaxres.surgery.tensors import Bundle, is_training_state


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """The way from a first checkpoint to a second, by path.

    Attributes:
        added: paths that only the second has.
        removed: paths that only the first has.
        renamed: old path to new, where the same values stand under another name.
        reshaped: path to both shapes.
        moved: for each path whose values differ, `relative` (the norm of the change over the norm of the
            first, or of the second if that is zero) and `largest` (the largest absolute change).
        unchanged: paths with equal values.
        other: differences in wiring, preprocessing and class names.
    """

    added: list[str]
    removed: list[str]
    renamed: dict[str, str]
    reshaped: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    moved: dict[str, dict[str, float]]
    unchanged: list[str]
    other: list[str]

    def _table(self) -> tuple[str, tables.Rows]:
        same = [*self.unchanged, *self.moved, *self.reshaped]
        everything = [*same, *self.added, *self.removed, *self.renamed, *self.renamed.values()]
        rows: list[tuple[str, int, str]] = []
        for name, chosen in (("added", self.added), ("removed", self.removed), ("unchanged", self.unchanged)):
            rows += [(name, len(chosen), some(paths.summarize(chosen, everything), 6))] * bool(chosen)
        renames = [f"{old} -> {new}" for old, new in self.renamed.items()]
        reshapes = [f"{path} {old} -> {new}" for path, (old, new) in self.reshaped.items()]
        rows += [
            (name, len(c), some(c, 3)) for name, c in (("renamed", renames), ("reshaped", reshapes)) if c
        ]
        parts: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for path, change in self.moved.items():
            parts[path.split("/")[0]][path] = change["relative"]
        for part, changes in list(parts.items())[:30]:
            most, median = max(changes, key=changes.__getitem__), np.median(list(changes.values()))
            detail = f"{part}: median {median:.2%}, most {changes[most]:.2%} at {most}"
            rows.append(("moved", len(changes), detail))
        differing = len(everything) - len(self.unchanged) - len(self.renamed)
        caption = f"{differing} tensors differ." if differing else "The tensors are identical."
        return " ".join([caption, *self.other]), rows

    def __repr__(self) -> str:
        caption, rows = self._table()
        return f"{caption}\n{tables.as_text(rows)}"

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def diff(first: Bundle, second: Bundle) -> Diff:
    """Compares two bundles, leaving out training state."""
    old, new = _arrays(first), _arrays(second)
    reshaped, moved, unchanged = {}, {}, []
    for path in filter(new.__contains__, old):
        if old[path].shape != new[path].shape:
            reshaped[path] = (old[path].shape, new[path].shape)
            continue
        a, b = old[path].astype(np.float64), new[path].astype(np.float64)
        if np.array_equal(a, b, equal_nan=True):
            unchanged.append(path)
        else:
            with np.errstate(invalid="ignore"):
                relative = np.linalg.norm(b - a) / (np.linalg.norm(a) or np.linalg.norm(b))
                moved[path] = {"relative": float(relative), "largest": float(np.abs(b - a).max())}

    removed, added = [path for path in old if path not in new], [path for path in new if path not in old]
    by_content = collections.defaultdict(list)
    for path in added:
        by_content[_content(path, new[path])].append(path)
    twins = {path: by_content[_content(path, old[path])] for path in removed}
    renamed = {path: names.pop(0) for path, names in twins.items() if names}

    other = []
    size = first.preprocessing.size if first.preprocessing else (224, 224)
    if first.graph and second.graph and (listed := wiring.differences(first.graph, second.graph, size)):
        other.append(f"The networks differ in {listed}.")
    if first.preprocessing and second.preprocessing and first.preprocessing != second.preprocessing:
        other.append(f"The input changed from {first.preprocessing} to {second.preprocessing}.")
    if first.classes and second.classes and first.classes != second.classes:
        other.append(f"The classes changed ({len(first.classes)} to {len(second.classes)}).")
    arrived = set(renamed.values())
    added, removed = [path for path in added if path not in arrived], [p for p in removed if p not in renamed]
    return Diff(added, removed, renamed, reshaped, moved, unchanged, other)


def _arrays(bundle: Bundle) -> dict[str, np.ndarray]:
    short = paths.paths_of(bundle.entries)
    uses = collections.Counter(short.values())
    names = {
        key: path if uses[path] == 1 else key for key, path in short.items() if not is_training_state(key)
    }
    values = bundle.read(list(names))
    ordered = sorted(names, key=lambda key: paths.natural_order(names[key]))
    arrays = {names[key]: trees.to_numpy(values[key]) for key in ordered}
    return {path: array for path, array in arrays.items() if array.dtype.kind not in "OSU"}


def _content(path: str, array: np.ndarray) -> Any:
    """Equal for a tensor under two names. Constant ones are everywhere, so their leaf name counts too."""
    constant = not array.size or bool((array == array.flat[0]).all())
    return array.shape, hashlib.sha256(array.tobytes()).digest(), path.rpartition("/")[2] if constant else ""

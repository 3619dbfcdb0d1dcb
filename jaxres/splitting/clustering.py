"""Groups that are fixed beforehand: of the classes by clustering or from the user's tree, and then of the channels."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxres.errors import JaxresError, some, suggestion
from jaxres.model import Model
from jaxres.splitting import regularizers
from jaxres.splitting.layout import CLASSES, Layout, Tree
from jaxres.surgery import classes as class_names
from jaxres.surgery import trees

_SWEEPS, _NEIGHBOURS, _MOST_DENSE, _DEEPEST = 3, 30, 4000, 3
_EXAMPLE = 'Write nested lists of class names, such as [["cat", "dog"], ["car", "ship"]].'


def spectral(vectors: np.ndarray, counts: tuple[int, ...], seed: int) -> tuple[Tree, np.ndarray]:
    """Clusters the classes' weight vectors, and then the clusters' means. Returns the tree and each class's group."""
    leaves = _clusters(vectors - vectors.mean(0), counts[0], seed)
    levels = [np.arange(counts[0])]
    for finer, coarser in itertools.pairwise(counts):
        means = np.stack([vectors[levels[-1][leaves] == group].mean(0) for group in range(finer)])
        levels.append(_clusters(means - vectors.mean(0), coarser, seed)[levels[-1]])
    return Tree(tuple(tuple(level.tolist()) for level in levels)), leaves


def _clusters(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Numbered in the order of their first members."""
    from sklearn import cluster

    if count >= len(vectors):
        return np.arange(len(vectors))
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    sparse = {"affinity": "nearest_neighbors", "n_neighbors": _NEIGHBOURS, "eigen_solver": "lobpcg"}
    clustering = cluster.SpectralClustering(
        count, random_state=seed, **sparse if len(vectors) > _MOST_DENSE else {}
    )
    with warnings.catch_warnings(action="ignore"):  # It warns of square input and of equal vectors.
        labels = clustering.fit_predict(vectors)
    for empty in sorted(set(range(count)) - set(labels.tolist())):
        labels[np.bincount(labels)[labels].argmax()] = empty
    order = {label: place for place, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.array([order[label] for label in labels.tolist()])


def of_nested(nested: Any, names: Sequence[str], counts: tuple[int, ...] | None) -> tuple[Tree, np.ndarray]:
    """The tree and each class's group, from lists or dicts around the classes' names or numbers."""
    found = list(_leaves(nested, ()))
    listed = [str(name) for _, members in found for name in members]
    places = class_names.find(listed, names)
    places |= {
        name: int(name)
        for name in listed
        if name not in places and class_names.is_number(name) and int(name) < len(names)
    }
    if unknown := [name for name in listed if name not in places]:
        raise JaxresError(
            f"The tree has classes that the model lacks: {some(unknown)}.{suggestion(unknown[0], names)}"
        )
    times = np.bincount([places[name] for name in listed], minlength=len(names))
    for problem, wrong in (("leaves out", times == 0), ("repeats", times > 1)):
        if wrong.any():
            raise JaxresError(
                f"The tree {problem} {some([names[i] for i in np.flatnonzero(wrong).tolist()])}. List each class once."
            )
    leaves = np.zeros(len(names), int)
    leaves[[places[name] for name in listed]] = np.repeat(
        np.arange(len(found)), [len(own) for _, own in found]
    )

    by_count = {}
    for depth in range(_DEEPEST + 1, 0, -1):
        numbers: dict[tuple[int, ...], int] = {}
        level = tuple(numbers.setdefault(place[:depth], len(numbers)) for place, _ in found)
        by_count[len(numbers)] = level
    known = [count for count in by_count if count > 1]
    counts = counts or (tuple(known[:_DEEPEST]) if len(known) > 1 else (*known, *known))
    if not counts or counts[0] != len(found) or not set(counts) <= set(known):
        raise JaxresError(
            f"The tree has {some(list(map(str, by_count)))} groups at its depths. It needs two or more, and --groups "
            f"must end in {len(found)} and use only those numbers and 1."
        )
    return Tree(tuple(by_count[count] for count in counts)), leaves


def _leaves(node: Any, place: tuple[int, ...]) -> Any:
    """Each leaf's place and members. A class beside lists is a leaf of its own."""
    children = list(node.values()) if isinstance(node, dict) else node
    if isinstance(children, str | int) and place:
        children = [children]
    if not isinstance(children, list | tuple) or not children or len(place) > _DEEPEST + 1:
        raise JaxresError(
            f"The tree has an empty group, a value that is no class, or over {_DEEPEST + 1} levels. {_EXAMPLE}"
        )
    if all(isinstance(child, str | int) for child in children):
        yield place, [child.strip() if isinstance(child, str) else child for child in children]
        return
    for number, child in enumerate(children):
        yield from _leaves(child, (*place, number))


def for_classes(
    model: Model, layout: Layout, leaves: np.ndarray, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Each unit's group, with widths in proportion to the groups' classes.

    Units go where they keep the most weight inside the blocks, which is the warm start; or, with `rng`, anywhere.
    """
    from scipy import optimize

    flat, groups = trees.flatten(model.variables), np.full(layout.coupling.count, -1)
    groups[layout.sides(layout.nodes[-1])[1]] = leaves
    energies = {
        n.name: regularizers.energy(np.asarray(flat[f"params/{n.name}/kernel"], np.float32))
        for n in layout.mixing
    }
    for bundle in [bundle for bundle in layout.bundles if bundle.name != CLASSES] * (1 if rng else _SWEEPS):
        places = _places(np.bincount(layout.tree.parents(0, bundle.level)[leaves]), len(bundle.units))
        if rng:
            groups[bundle.units] = rng.permutation(places)
            continue
        gains = np.zeros((layout.coupling.count, layout.tree.count(bundle.level)))
        for node in layout.mixing:
            level, energy = layout.levels[node.name], energies[node.name] / (energies[node.name].sum() or 1)
            for (own, other), matrix in ((layout.sides(node), energy), (layout.sides(node)[::-1], energy.T)):
                if np.isin(own, bundle.units).any():
                    together = layout.at_level(groups, level)[other, None] == layout.tree.parents(
                        bundle.level, level
                    )
                    np.add.at(gains, own, matrix @ together.astype(np.float32))
        groups[bundle.units] = places[
            optimize.linear_sum_assignment(gains[bundle.units][:, places], maximize=True)[1]
        ]
    return groups


def _places(classes: np.ndarray, width: int) -> np.ndarray:
    """The group of each of `width` places. Group g ends at its share of the classes so far, and none is empty."""
    ends = np.round(width * np.cumsum(classes) / classes.sum()).astype(int)
    sizes = np.diff(ends, prepend=0)
    for empty in np.flatnonzero(sizes == 0):
        if sizes.max() > 1:
            sizes[sizes.argmax()] -= 1
            sizes[empty] = 1
    return np.repeat(np.arange(len(classes)), sizes)

"""Pure operations on trees of arrays, by path."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxres import paths
from jaxres.errors import JaxresError, some

Tree = Any


def key_of(path: tuple[Any, ...]) -> str:
    """A JAX key path as slash-separated text."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Tree) -> dict[str, Any]:
    """The leaves by key, in JAX's order. List items are keyed by their index."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    flat = {key_of(path): leaf for path, leaf in leaves}
    if len(flat) != len(leaves):
        raise JaxresError("Two leaves of the tree have the same path, as names contain '/'. Rename one.")
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts from leaves by key, in natural order."""
    tree: dict[str, Any] = {}
    for key in sorted(flat, key=paths.natural_order):
        *parents, name = key.split("/")
        node = tree
        for depth, part in enumerate(parents, start=1):
            if "/".join(parents[:depth]) in flat:
                raise JaxresError(f"{'/'.join(parents[:depth])} is both a tensor and a subtree. Rename one.")
            node = node.setdefault(part, {})
        node[name] = flat[key]
    return tree


def update(tree: Tree, flat: Mapping[str, Any]) -> Tree:
    """The tree, in its own containers, with the leaves of `flat` in place of those with the same keys."""
    return jax.tree_util.tree_map_with_path(lambda path, leaf: flat.get(key_of(path), leaf), tree)


def is_float(leaf: Any) -> bool:
    """Whether a leaf holds floating-point numbers."""
    return jnp.issubdtype(leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype, jnp.floating)


def is_random_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key, which numpy cannot hold."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(leaf: Any) -> np.ndarray:
    """A leaf's values on the host; for a typed random key, its data."""
    return np.asarray(jax.random.key_data(leaf) if is_random_key(leaf) else leaf)


def like(leaf: Any, values: Any) -> Any:
    """The inverse of `to_numpy`: the values, as a typed random key if `leaf` is one."""
    return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf)) if is_random_key(leaf) else values


def select(tree: Tree, patterns: paths.Patterns) -> Tree:
    """Only the leaves that the patterns match."""
    flat = flatten(tree)
    return _rebuild({key: flat[key] for key in paths.select(patterns, flat)}, tree)


def drop(tree: Tree, patterns: paths.Patterns) -> Tree:
    """All but the leaves that the patterns match."""
    flat = flatten(tree)
    dropped = set(paths.select(patterns, flat))
    return _rebuild({key: leaf for key, leaf in flat.items() if key not in dropped}, tree)


def rename(tree: Tree, rules: Mapping[str, str]) -> Tree:
    """The same leaves under new paths; `rules` maps patterns to replacements."""
    flat = flatten(tree)
    return _rebuild({new: flat[old] for old, new in paths.rename(rules, flat).items()}, tree)


def graft(tree: Tree, donor: Tree, path: str, at: str | None = None) -> Tree:
    """The tree with the donor's subtree `path` in place of, or added as, its subtree `at` (or `path`)."""
    scion = flatten(rename(select(donor, path), {path: at}) if at else select(donor, path))
    flat = flatten(tree)
    try:
        replaced = set(paths.select(at or path, flat))
    except JaxresError:
        replaced = set()
    return _rebuild({key: leaf for key, leaf in flat.items() if key not in replaced} | scion, tree, donor)


def cast(tree: Tree, dtype: Any, patterns: paths.Patterns = "**") -> Tree:
    """The tree with the matched floating-point leaves in another dtype."""
    flat, dtype = flatten(tree), _float_dtype(dtype)
    chosen = [key for key in paths.select(patterns, flat) if is_float(flat[key])]
    arrays = {key: flat[key] if hasattr(flat[key], "astype") else np.asarray(flat[key]) for key in chosen}
    return update(tree, {key: array.astype(dtype) for key, array in arrays.items()})


def average(trees: Sequence[Tree], weights: Sequence[float] | None = None) -> Tree:
    """The weighted mean of trees of one structure. Leaves that are not floats come from the last tree."""
    shares = np.ones(len(trees)) if weights is None else np.asarray(weights, float)
    if not trees or shares.shape != (len(trees),) or not shares.sum() > 0:
        raise JaxresError(
            "To average, give at least one checkpoint, and one weight for each, of positive sum."
        )
    flats = [flatten(tree) for tree in trees]
    shapes = [{(key, np.shape(leaf)) for key, leaf in flat.items()} for flat in flats]
    for number, other in enumerate(shapes[1:], start=2):
        if differing := sorted({key for key, _ in other ^ shapes[0]}, key=paths.natural_order):
            raise JaxresError(
                f"Checkpoints 1 and {number} differ in {some(differing)}. Average only one network's checkpoints."
            )
    means = {}
    for key, last in flats[-1].items():
        if is_float(last):
            total = sum(
                share * np.asarray(flat[key], np.float64) for share, flat in zip(shares, flats, strict=True)
            )
            means[key] = np.asarray(total / shares.sum(), np.asarray(last).dtype)
    return update(trees[-1], means)


def _float_dtype(given: Any) -> Any:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(given), jnp.floating):
            return jnp.dtype(given)
    raise JaxresError(f"Cannot cast to {given!r}. Use a floating-point dtype: float32, bfloat16 or float16.")


def _rebuild(flat: Mapping[str, Any], *originals: Tree) -> Tree:
    """Nested dicts, with a list or tuple wherever an original has one and no index is missing."""
    sequences = {key: kind for tree in reversed(originals) for key, kind in _sequences(tree, ())}

    def build(node: Any, path: tuple[str, ...]) -> Any:
        if "/".join(path) in flat:
            return node
        built = {name: build(child, (*path, name)) for name, child in node.items()}
        whole = list(built) == [str(i) for i in range(len(built))]
        return sequences[path](built.values()) if path in sequences and whole else built

    return build(nest(flat), ())


def _sequences(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], type]]:
    if type(node) in (list, tuple):
        yield path, type(node)
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _sequences(child, (*path, str(name)))

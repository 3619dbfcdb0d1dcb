"""Pictures of a split, as PNG in base64: the assignments, the weights sorted by group, and the tree of classes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxres.errors import some
from jaxres.reporting import plots
from jaxres.splitting import assignments, regularizers
from jaxres.splitting.layout import Layout, Tree

_COLUMNS, _MOST_PANELS, _MOST_LEAVES, _MOST_PIXELS = 4, 12, 40, 512


def of_training(layout: Layout, names: Sequence[str], variables: Mapping[str, Any]) -> dict[str, str]:
    """All three, from the variables by key of a model that is learning its groups."""
    soft = assignments.soft(variables)
    groups = assignments.hardened(layout, soft)
    found = {"assignments": shares(soft), "weights": weights(layout, groups, variables)}
    return found | {"classes": tree(layout.tree, leaves(layout, groups, names))}


def leaves(layout: Layout, groups: np.ndarray, names: Sequence[str]) -> list[list[str]]:
    """The classes of each of the classifier's groups."""
    own = layout.classes(groups)
    return [
        [names[index] for index in np.flatnonzero(own == group).tolist()]
        for group in range(layout.tree.count(0))
    ]


def shares(soft: assignments.Soft) -> str:
    """Each assignment, with a row for each group and its channels sorted. Dark is 1."""
    figure, panels = _panels(list(soft), 1.1)
    for name, axes in panels.items():
        values = np.asarray(soft[name])
        order = np.lexsort((-values.max(0), values.argmax(0)))
        axes.imshow(values[:, order], "Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    return plots.png(figure)


def weights(layout: Layout, groups: np.ndarray, variables: Mapping[str, Any]) -> str:
    """The size of each layer's weights, inputs down and outputs across, with its blocks outlined."""
    figure, panels = _panels([node.name for node in layout.mixing], 2.3)
    for name, axes in panels.items():
        level = layout.levels[name]
        rows, columns = (
            layout.at_level(groups, level)[s] for s in layout.sides(layout.coupling.graph.by_name[name])
        )
        sizes = np.sqrt(regularizers.energy(np.asarray(variables[f"params/{name}/kernel"], np.float32)))
        inside = np.sum(sizes**2, where=rows[:, None] == columns) / max(np.sum(sizes**2), 1e-30)
        shown = (
            np.argsort(side, kind="stable")[:: -(-len(side) // _MOST_PIXELS)] for side in (rows, columns)
        )
        sizes = sizes[np.ix_(*shown)]
        extent = (0, len(columns), len(rows), 0)
        axes.imshow(sizes, "Blues", vmin=0, vmax=np.quantile(sizes, 0.99), aspect="auto", extent=extent)
        for group in range(layout.tree.count(level)):
            (top, bottom), (left, right) = (
                ((side < group).sum(), (side <= group).sum()) for side in (rows, columns)
            )
            axes.plot(
                [left, right, right, left, left], [top, top, bottom, bottom, top], color="#c2410c", lw=0.8
            )
        axes.set_xlabel(f"{inside:.0%} of the squares inside", fontsize=8)
    return plots.png(figure)


def tree(levels: Tree, classes: list[list[str]]) -> str:
    """The branches from the trunk on the left to each leaf's classes."""
    paths = sorted(zip(*levels.levels[::-1], strict=True))[:_MOST_LEAVES]
    figure = Figure((9, 0.5 + 0.35 * len(paths)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, 14), ylim=(len(paths) - 0.3, -0.7))
    axes.set_axis_off()
    for row, path in enumerate(paths):
        heights = [
            np.mean([i for i, p in enumerate(paths) if p[:n] == path[:n]]) for n in range(len(path) + 1)
        ]
        axes.plot(np.linspace(0, 2, len(heights)), heights, color="#8296b0", marker="o", markersize=3)
        text = some([name.split(", ")[0][:20] for name in classes[path[-1]]], 7)
        axes.text(2.2, row, text, va="center", fontsize=9, parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # The font may lack a name's letters.
        return plots.png(figure)


def _panels(names: list[str], height: float) -> tuple[Figure, dict[str, Any]]:
    """Axes for evenly spaced names, the first and the last among them."""
    shown = [names[i] for i in np.unique(np.linspace(0, len(names) - 1, _MOST_PANELS).round().astype(int))]
    rows = -(-len(shown) // _COLUMNS)
    figure = Figure((9, height * rows), layout="tight")
    panels = {
        name: figure.add_subplot(rows, _COLUMNS, i, xticks=[], yticks=[]) for i, name in enumerate(shown, 1)
    }
    for name, axes in panels.items():
        axes.set_title(name, fontsize=8, parse_math=False)
    return figure, panels

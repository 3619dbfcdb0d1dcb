"""Which layers are split into how many groups, and which channels share an assignment.

Level 0 is the classifier, level 1 the last stage, and level 2 the stage before it.
"""

import dataclasses
import functools
import itertools

import numpy as np

from jaxres.errors import JaxresError
from jaxres.graph import backbone, channels
from jaxres.graph.channels import Coupling
from jaxres.graph.graph import Node
from jaxres.model import Model
from jaxres.surgery import head

CLASSES = "classes"


@dataclasses.dataclass(frozen=True)
class Tree:
    """For each level that is split, the group that each of the classifier's groups belongs to there."""

    levels: tuple[tuple[int, ...], ...]

    @classmethod
    def even(cls, counts: tuple[int, ...]) -> "Tree":
        """Each group takes its share of consecutive groups of the level before, the first ones one more."""
        levels = [np.arange(counts[0])]
        for finer, coarser in itertools.pairwise(counts):
            sizes = [len(part) for part in np.array_split(np.arange(finer), coarser)]
            levels.append(np.repeat(np.arange(coarser), sizes)[levels[-1]])
        return cls(tuple(tuple(level.tolist()) for level in levels))

    def count(self, level: int) -> int:
        """The number of groups."""
        return max(self.levels[level]) + 1

    def parents(self, level: int, coarser: int) -> np.ndarray:
        """For each group of a level, its group at the same level or one nearer the input."""
        found = np.zeros(self.count(level), int)
        found[list(self.levels[level])] = self.levels[coarser]
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    """Units of channels that have one assignment, at the level nearest the output that touches them."""

    name: str
    level: int
    units: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The split of one network.

    Attributes:
        levels: the level of each layer that is split, in the order in which they run.
        stages: the paths of the stages that are split.
    """

    coupling: Coupling
    tree: Tree
    levels: dict[str, int]
    stages: list[str]

    @classmethod
    def of(cls, model: Model, tree: Tree) -> "Layout":
        """Finds the layers, and refuses a network that is too small for the tree."""
        graph = model.require_graph("split")
        heads, stages = head.classifiers(graph), backbone.stages(graph)[::-1][: len(tree.levels) - 1]
        if not heads or len(graph.shapes()[graph.outputs["logits"]]) != 1:
            raise JaxresError(
                "split needs a classifier that ends in one whole layer. Start from the unsplit model."
            )
        if len(stages) < len(tree.levels) - 1:
            raise JaxresError(
                f"The network has {len(stages)} stages, so it takes at most {len(stages) + 1} numbers of groups "
                "over 1. Give --groups fewer, such as 1-1-2."
            )
        levels = {heads[0].name: 0}
        for node in channels.linear(graph.slice({"logits": "logits"}))[::-1]:
            if (stage := node.name.split("/")[0]) in stages:
                levels[node.name] = stages.index(stage) + 1
        layout = cls(
            channels.couple(graph, model.preprocessing.size), tree, dict(reversed(levels.items())), stages
        )
        for node in layout.nodes:
            narrowest, count = (
                min(len(set(side)) for side in layout.sides(node)),
                tree.count(levels[node.name]),
            )
            if narrowest < count:
                raise JaxresError(
                    f"{node.name} can be cut into {narrowest} parts at most, not {count}. Lower --groups."
                )
        return layout

    @property
    def nodes(self) -> list[Node]:
        """The layers that are split."""
        return [self.coupling.graph.by_name[name] for name in self.levels]

    @property
    def mixing(self) -> list[Node]:
        """Those with weights outside the blocks. A grouped convolution has none."""
        return list(filter(channels.mixes, self.nodes))

    def sides(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """The units of a layer's inputs and of its outputs."""
        return self.coupling.units[node.inputs[0]], self.coupling.units[node.name]

    @functools.cached_property
    def unit_levels(self) -> np.ndarray:
        """The level of each unit's assignment; past the last level for one that has none."""
        found = np.full(self.coupling.count, len(self.tree.levels))
        for node in self.nodes:
            for side in self.sides(node):
                found[side] = np.minimum(found[side], self.levels[node.name])
        return found

    @functools.cached_property
    def bundles(self) -> list[Bundle]:
        """The classes, and then the others from the output down. Each is named after its first layer."""
        first = np.full(self.coupling.count, "", object)
        for name in reversed(self.coupling.units):
            first[self.coupling.units[name]] = name.replace("/", ".")
        first[self.sides(self.nodes[-1])[1]] = CLASSES
        found: dict[tuple[str, int], list[np.ndarray]] = {}
        for units in self.coupling.bundles[::-1]:
            if (level := int(self.unit_levels[units[0]])) < len(self.tree.levels):
                found.setdefault((first[units[0]], level), []).append(units)
        names = [name for name, _ in found]
        bundles = [
            Bundle(
                name if names.count(name) == 1 else f"{name}.{level}", level, np.sort(np.concatenate(parts))
            )
            for (name, level), parts in found.items()
        ]
        return sorted(bundles, key=lambda bundle: (bundle.name != CLASSES, bundle.level))

    def at_level(self, groups: np.ndarray, level: int) -> np.ndarray:
        """Each unit's group at a level, from that at its own; -1 for a unit that has none there."""
        found = np.full(len(groups), -1)
        for own in range(level + 1):
            chosen = (self.unit_levels == own) & (groups >= 0)
            found[chosen] = self.tree.parents(own, level)[groups[chosen]]
        return found

    def classes(self, groups: np.ndarray) -> np.ndarray:
        """Each class's group."""
        found: np.ndarray = groups[self.sides(self.nodes[-1])[1]]
        return found

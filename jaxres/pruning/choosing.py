"""Which units of channels stay."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from jaxres import paths
from jaxres.errors import JaxresError
from jaxres.graph import channels
from jaxres.graph.channels import Coupling

_VECTOR = 16
_CLOSE = 0.95
"""A budget counts as met from this share of it."""
_LEAST_SHARE = 0.25
"""No bundle goes below this share of its width while any other can still give."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """What the network costs, by the number of units that each bundle keeps.

    Each layer's cost is its factor times its input's width (or 1, if it has groups) times its output's.
    """

    factors: np.ndarray
    inputs: np.ndarray
    grouped: np.ndarray
    outputs: np.ndarray

    @classmethod
    def of(cls, coupling: Coupling, size: tuple[int, int], measure: str) -> "Cost":
        """`measure` is "macs", of the main output, or "params", of all kernels."""
        graph = coupling.graph
        graph = graph.slice(dict(list(graph.outputs.items())[: 1 if measure == "macs" else None]))
        shapes, rows = graph.shapes(size), []
        firsts = [bundle[0] for bundle in coupling.bundles]
        for node in channels.linear(graph):
            given, grouped = shapes[node.inputs[0]], not channels.mixes(node)
            kernel = math.prod(node.layer.weights(given)["kernel"].shape)
            factor = (node.layer.macs(given) if measure == "macs" else kernel) / shapes[node.name][-1]
            reads, makes = (
                np.bincount(coupling.units[name], minlength=coupling.count)[firsts]
                for name in (node.inputs[0], node.name)
            )
            rows.append((factor / (1 if grouped else given[-1]), reads * (not grouped), grouped, makes))
        return cls(*map(np.array, zip(*rows, strict=True)))

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """For counts of shape (..., bundles)."""
        found: np.ndarray = (
            (counts @ self.inputs.T + self.grouped) * (counts @ self.outputs.T)
        ) @ self.factors
        return found


class Choice:
    """The bundles of a network, each with its best units first."""

    def __init__(
        self, coupling: Coupling, scores: np.ndarray, leave: Collection[str], multiple: int | None
    ) -> None:
        """`leave` selects layers whose outputs stay whole. Widths become multiples of `multiple`."""
        graph, self._count = coupling.graph, coupling.count
        left = paths.select(leave, list(graph.by_name), "leave rule")
        fixed = coupling.mask(*graph.inputs, *graph.outputs.values(), *left)
        self._ranked = [bundle[np.argsort(-scores[bundle], kind="stable")] for bundle in coupling.bundles]
        self._sums = [np.concatenate([[0], np.cumsum(scores[bundle])]) for bundle in self._ranked]
        self.whole = np.array([len(bundle) for bundle in self._ranked])
        self._free = np.array([not fixed[bundle[0]] for bundle in self._ranked])
        # A unit of a grouped layer has several channels.
        sizes = np.zeros(coupling.count, int)
        for node in channels.linear(graph):
            sizes = np.maximum(sizes, np.bincount(coupling.units[node.name], minlength=coupling.count))
        sizes = np.array([max(sizes[bundle[0]], 1) for bundle in self._ranked])
        multiples = np.array([multiple or _fast_multiple(width) for width in self.whole * sizes])
        self._steps, self._may_refine = multiples // np.gcd(multiples, sizes), multiple is None

    def mask(self, counts: np.ndarray) -> np.ndarray:
        """The units that stay, if each bundle keeps so many."""
        kept = np.zeros(self._count, bool)
        for bundle, count in zip(self._ranked, counts, strict=True):
            kept[bundle[:count]] = True
        return kept

    def evenly(self, shares: float | np.ndarray) -> np.ndarray:
        """The counts that keep a share of every bundle."""
        rounded = np.maximum(np.floor(self.whole * shares / self._steps + 0.5), 1) * self._steps
        rounded = np.where(shares >= 1, self.whole, np.minimum(rounded, self.whole))
        return np.where(self._free, rounded, self.whole).astype(int)

    def within(self, cost: Cost, budget: float) -> np.ndarray:
        """The counts that meet a budget. Steps go where they lose the least score for the cost that they save.

        Where whole steps cannot come close to the budget, as in a tiny network, they are halved.
        """
        steps = self._steps
        while True:
            counts = self._descend(cost, budget, steps, self.whole, self._free)
            met, finest = cost(counts) <= budget, not self._may_refine or steps.max() == 1
            if met and (finest or cost(counts) >= _CLOSE * budget):
                return self._closer(cost, budget, steps, counts)
            if finest:
                raise JaxresError(
                    f"The network cannot go below {cost(counts) / budget:.3g} times the budget without an empty "
                    "layer. Ask for more, or narrow --leave and --multiple."
                )
            steps = np.maximum(steps // 2, 1)

    def _closer(self, cost: Cost, budget: float, steps: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """While much of the budget is unused, widens one bundle at the cost of the others."""
        while cost(counts) < _CLOSE * budget:
            tries = [
                self._descend(
                    cost, budget, steps, np.minimum(counts + steps * wider, self.whole), self._free & ~wider
                )
                for wider in np.eye(len(counts), dtype=bool)[counts < self.whole]
            ]
            better = [own for own in tries if cost(counts) < cost(own) <= budget]
            if not better:
                break
            counts = max(better, key=lambda own: float(cost(own)))
        return counts

    def _descend(
        self, cost: Cost, budget: float, steps: np.ndarray, start: np.ndarray, free: np.ndarray
    ) -> np.ndarray:
        counts = start.copy()

        def best(wanted: np.ndarray, allowed: np.ndarray, sign: int) -> int:
            """The bundle whose move to `wanted` changes the score least, or with a sign of -1 most, for its cost."""
            saved = np.abs(cost(counts + np.diag(wanted - counts)) - cost(counts))
            lost = [abs(sums[a] - sums[b]) for sums, a, b in zip(self._sums, counts, wanted, strict=True)]
            return int(np.where(allowed, sign * np.array(lost) / np.maximum(saved, 1e-9), np.inf).argmin())

        while cost(counts) > budget:
            fewer = np.maximum((counts - 1) // steps * steps, np.minimum(steps, counts))
            after = cost(counts + np.diag(fewer - counts))
            allowed = free & (after < cost(counts))
            if not allowed.any():
                return counts
            for preferred in (after >= _CLOSE * budget, fewer >= _LEAST_SHARE * self.whole):
                allowed = allowed & preferred if (allowed & preferred).any() else allowed
            place = best(fewer, allowed, 1)
            counts[place] = fewer[place]
        while True:  # The last step may have left room for smaller ones.
            more = np.minimum(counts + steps, self.whole)
            allowed = (more > counts) & (cost(counts + np.diag(more - counts)) <= budget)
            if not allowed.any():
                return counts
            place = best(more, allowed, -1)
            counts[place] = more[place]


def _fast_multiple(width: int) -> int:
    """Whole vectors of a CPU and tiles of a GPU. A narrow layer would have too few widths to choose from."""
    return _VECTOR if width >= 4 * _VECTOR else 1 << max(int(width // 8).bit_length() - 1, 0)

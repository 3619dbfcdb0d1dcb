"""Judging readings of one file: whether it holds evidence, which of two is better, and whether one fits."""

import itertools
import math
from collections.abc import Collection, Iterable

import numpy as np

from jaxres.formats.common.network import Network
from jaxres.formats.evidence import drawing, inputs
from jaxres.formats.evidence.meter import Meter, Seen, Weights
from jaxres.graph import weights as costs
from jaxres.graph.graph import IMAGE, Graph

Size = tuple[int, int]
_FIRST_NORMS, _LEAST_AGREEMENT = 6, 4.5
_MACS, _PIXELS, _MOST_IMAGES = 3e9, 2**15, 32
_MOST_MACS, _LARGEST_SIDE, _LARGEST_MAP = 5e10, 320, 2**23
_FLOORS = np.array([0.0008, 0.03, 0.05])
"""Below these, the gap of the means and those of the variances are the images' doing."""
_FOR_AN_EDGE, _EDGE_FLOOR = 5.0, 0.0002
_HOPELESS, _PATIENCE, _PROMISING = 4.0, 12, 0.12
_KEPT_METERS, _LEAST_CHANNELS = 3, 4


class Bench:
    """The drawn images, fitted to each stem that is tried, with what has been computed on them."""

    def __init__(self) -> None:
        self.weights = Weights()
        self._probes: dict[Size, Meter] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._meters: dict[object, Meter] = {}
        self._counts: dict[Size, int] = {}

    def has_evidence(self, network: Network, size: Size) -> bool:
        """Whether its first norms' statistics come from passes through its weights, as random ones do not."""
        if not _is_affordable(network.graph, _limited(size)):
            return False
        first = itertools.islice(self._probe(network, size).norms(network), _FIRST_NORMS)
        totals = enumerate(itertools.accumulate(seen.agreement for seen in first), start=1)
        return any(total / math.sqrt(count) > _LEAST_AGREEMENT for count, total in totals)

    def meter(self, network: Network, size: Size, kind: str) -> Meter:
        """The one whose images are fitted to this network's stem."""
        size, bands = _limited(size), network.graph.inputs[IMAGE][-1]
        key = size, kind, tuple(seen.key for seen in inputs.first_norms(self._probe(network, size), network))
        if key not in self._meters:
            if size not in self._counts:
                affordable = min(_MACS // costs.count_macs(network.graph, size), _PIXELS // math.prod(size))
                self._counts[size] = int(np.clip(affordable, 6 if min(size) > 100 else 12, _MOST_IMAGES))
            components = drawing.components(kind, self._counts[size], size, bands)
            numbers = inputs.fit(network, components, self.weights, self._numbers.get(kind))
            self._numbers.setdefault(kind, numbers)
            self._meters[key] = Meter(inputs.images(components, numbers), self.weights)
        self._meters[key] = self._meters.pop(key)
        for old in list(self._meters.values())[:-_KEPT_METERS]:
            old.forget()
        return self._meters[key]

    def _probe(self, network: Network, size: Size) -> Meter:
        size = _limited(size)
        if size not in self._probes:
            count = max(2**12 // math.prod(size), 1)
            self._probes[size] = Meter(
                drawing.textures(count, size, network.graph.inputs[IMAGE][-1]), self.weights
            )
        return self._probes[size]


def _is_affordable(graph: Graph, size: Size) -> bool:
    largest = max(map(math.prod, graph.shapes(size).values()))
    reaches = (
        np.multiply(getattr(n.layer, "kernel", 1), getattr(n.layer, "dilation", 1)) for n in graph.nodes
    )
    is_near = all(np.max(reach) <= _LARGEST_SIDE for reach in reaches)
    return is_near and largest <= _LARGEST_MAP and costs.count_macs(graph, size) <= _MOST_MACS


def _limited(size: Size) -> Size:
    return min(size[0], _LARGEST_SIDE), min(size[1], _LARGEST_SIDE)


def gain(
    old: Iterable[Seen], new: Iterable[Seen], needed: float, variances: float, edges: Collection[str] = ()
) -> float:
    """How much better the new reading is: the sum over the norms of the logarithm of the ratio of their gaps.

    It stops where the new one cannot be expected to gain what is `needed`. `variances` is the weight of their gaps.
    `edges` are the norms at which the readings' windows meet the padding differently. That moves the means whatever
    the images show, so it counts several times.
    """
    before, rest, total, differing = dict[str, Seen](), iter(old), 0.0, 0
    met = 0
    for seen in new:
        while seen.origin not in before and (own := next(rest, None)):
            before[own.origin] = own
        if (other := before.get(seen.origin)) is None or other.shift is seen.shift:
            continue
        ratios = np.subtract(
            *(np.log(np.add((own.gap, *own.variance_gaps), _FLOORS)) for own in (other, seen))
        )
        total += float(ratios[0] + variances * seen.is_map * ratios[1:].sum())
        if seen.name in edges:
            total += _FOR_AN_EDGE * math.log((other.gap + _EDGE_FLOOR) / (seen.gap + _EDGE_FLOOR))
        met += seen.name in edges
        differing += not edges or met > 1
        if total < min(needed, 0) - _HOPELESS or (
            differing == (1 if edges else _PATIENCE) and total < _PROMISING * needed
        ):
            break
    return total


def misfit(norms: Iterable[Seen], least: float, jump: float) -> Seen | None:
    """The first norm whose gap is over `least` and, unless it is several times that, `jump` times the usual gap."""
    maps = [seen for seen in norms if seen.is_map and len(seen.shift) >= _LEAST_CHANNELS]
    usual = np.quantile([seen.gap for seen in maps] or [0], 0.25)
    return next((seen for seen in maps if seen.gap > np.clip(jump * usual, least, 4 * least)), None)

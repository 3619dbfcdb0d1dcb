"""The ways in which a file's batch norms can stand among its convolutions."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxres.formats.structure.blocks import Unit
from jaxres.formats.structure.stored import Stored

Site = tuple[Stored | None, str]
"""A convolution, and whether the norm is "before" or "after" it. None stands for the end of the last block."""
_ORDERS = {"post": ("after",), "pre": ("before",), "pyramid": ("before",)}


@dataclasses.dataclass(frozen=True)
class Placing:
    """One of the ways.

    Attributes:
        words: what tells it from the others. The first is "post" for norms after the blocks' convolutions, "pre" for
            norms before them, and "pyramid" for one more at the end of each branch.
        left: the norms that it has no place for.
    """

    words: tuple[str, ...]
    norms: dict[Site, Stored]
    left: list[Stored]


def placings(units: Sequence[Unit], norms: Sequence[Stored], order: Sequence[Stored]) -> Iterator[Placing]:
    """Each way that leaves no site empty, the usual ones first. `order` is that of the file's layers."""
    if not norms:
        yield Placing(("post",), {}, [])
        return
    places = {layer: place for place, layer in enumerate(order)}
    modules = {unit.module for unit in units if unit.module}
    pools: dict[object, list[Stored]] = {}
    for norm in norms:
        around = (norm.path[:depth] for depth in range(len(norm.path)))
        pools.setdefault(next((path for path in around if path in modules), None), []).append(norm)
    choices = (
        _ORDERS,
        ("stem-norm", "bare-stem"),
        ("normed-projection", "bare-projection", "norm-first-projection"),
        ("normed-plain", "bare-plain"),
        ("norms-in-order", "projection-norm-last", "projection-norm-first"),
        ("last-norm", "no-last-norm"),
    )
    for words in itertools.product(*choices):
        if words[0] == "post" and words[-1] == "last-norm":
            continue
        sites = [(unit, site) for unit in units for site in _sites(unit, unit is units[0], words, places)]
        sites += [(units[0], (None, "after"))] * (words[-1] == "last-norm")
        if found := _filled(units, sites, {key: list(pool) for key, pool in pools.items()}):
            taken = set(found.values())
            yield Placing(words, found, [norm for norm in norms if norm not in taken])


def _sites(unit: Unit, is_stem: bool, words: tuple[str, ...], places: dict[Stored, int]) -> list[Site]:
    order, stem, projected, plain, position, _ = words
    if not unit.is_block:
        return [(unit.convs[0], "after")] * (stem == "stem-norm" if is_stem else plain == "normed-plain")
    sites: list[Site] = [(conv, side) for conv in unit.convs for side in _ORDERS[order]]
    sites += [(unit.convs[-1], "after")] * (order == "pyramid")
    if unit.projection and projected != "bare-projection":
        own = sum(places[conv] < places[unit.projection] for conv in unit.convs)
        in_order = len(sites) if own == len(unit.convs) else own
        place = {"norms-in-order": in_order, "projection-norm-last": len(sites)}.get(position, 0)
        sites.insert(place, (unit.projection, "after" if projected == "normed-projection" else "before"))
    return sites


def _filled(
    units: Sequence[Unit], sites: list[tuple[Unit, Site]], pools: dict[object, list[Stored]]
) -> dict[Site, Stored] | None:
    """Each site takes the next norm of its width in its block's module, or else of those in no block's."""
    found, opening = {}, next(unit for unit in units if unit.is_block).convs[0]
    for unit, (conv, side) in sites:
        width = units[-1].outputs if conv is None else conv.outputs if side == "after" else _taken(unit, conv)
        pool = pools.get(unit.module if conv and unit.module and conv.is_under(unit.module) else None)
        # The stem's norm may serve as the first block's pre-activation.
        is_short = (conv, side) == (opening, "before") and len(pool or ()) < len(unit.convs)
        pool = pools.get(None, []) if pool is None or is_short else pool
        if (norm := next((norm for norm in pool if norm.outputs == width), None)) is None:
            return None
        pool.remove(norm)
        found[conv, side] = norm
    return found


def _taken(unit: Unit, conv: Stored) -> int:
    """The width of what a convolution reads, all its groups together."""
    place = unit.convs.index(conv) if conv in unit.convs else 0
    return unit.convs[place - 1].outputs if place else unit.inputs

"""Parsing a row of convolutions into a stem, residual blocks and plain convolutions between them."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxres.formats.structure.stored import Path, Stored, common

# What each reading of some convolutions costs. The cheapest parse of the whole row is taken.
_PLAIN, _PASSED_OVER = 1.2, 3.0
_UNUSUAL, _OUTSIDE_A_MODULE, _ACROSS_MODULES = 0.5, 0.6, 2.5
_LONGEST = 5


@dataclasses.dataclass(frozen=True)
class Unit:
    """A residual block, or one plain convolution.

    Attributes:
        inputs: the width that it takes.
        module: the one that holds a block and no other convolution, if there is one.
        gate: its squeeze-and-excitation.
    """

    inputs: int
    convs: tuple[Stored, ...]
    projection: Stored | None = None
    module: Path | None = None
    gate: tuple[Stored, ...] = ()

    @property
    def is_block(self) -> bool:
        """Whether it has a shortcut."""
        return len(self.convs) > 1

    @property
    def outputs(self) -> int:
        """Its width."""
        return self.convs[-1].outputs

    @property
    def layers(self) -> list[Stored]:
        """All that have a kernel."""
        return [*self.convs, *filter(None, [self.projection]), *self.gate]


def parses(stem: Stored, layers: Sequence[Stored]) -> list[list[Unit]]:
    """The cheapest parses. There are several where a projection has the shape of another convolution."""
    gates = _gates(layers)
    gated = {layer for gate in gates for layer in gate}
    convs = [layer for layer in layers if layer.kind == "conv" and layer is not stem and layer not in gated]
    sizes = collections.Counter(c.path[:depth] for c in [stem, *convs] for depth in range(1, len(c.path)))
    rows = (convs, _by_width(convs, sizes))
    found = [_parse(stem, row, sizes, is_late) for row in rows for is_late in (True, False)]
    least, kept = min(cost for cost, _ in found), list[list[Unit]]()
    for cost, units in found:
        if (
            cost <= least + 1e-6
            and (whole := _with_gates(_with_projections(units, convs), gates)) not in kept
        ):
            kept.append(whole)
    return kept


def _by_width(convs: list[Stored], sizes: collections.Counter[Path]) -> list[Stored]:
    """Blocks from narrow to wide, for sorted names that do not count them straight through."""

    def block(conv: Stored) -> Path:
        around = (conv.path[:depth] for depth in range(1, len(conv.path)))
        return next((path for path in around if sizes[path] <= _LONGEST), conv.path)

    groups = [list(group) for _, group in itertools.groupby(convs, block)]
    groups.sort(key=lambda group: (max(c.outputs for c in group), max(c.inputs for c in group[:1])))
    return [conv for group in groups for conv in group]


def _parse(
    stem: Stored, convs: list[Stored], sizes: collections.Counter[Path], is_late: bool
) -> tuple[float, list[Unit]]:
    """`is_late` takes the later of two convolutions that could each be a block's projection."""
    # After each convolution and for each width: the least cost, the last unit, and where that began.
    best: list[dict[int, tuple[float, Unit | None, int, int]]] = [{} for _ in range(len(convs) + 1)]
    best[0][stem.outputs] = (0.0, None, -1, 0)
    for start in range(len(convs)):
        for width, (cost, *_) in sorted(best[start].items(), key=lambda item: item[1][0])[:8]:
            steps = [(_PASSED_OVER, None, 1), *_units(convs, start, width, sizes, is_late)]
            for price, unit, count in steps:
                ends, after = best[start + count], unit.outputs if unit else width
                if after not in ends or cost + price < ends[after][0] - 1e-9:
                    ends[after] = (cost + price, unit, start, width)
    end, width, units = len(convs), min(best[-1], key=lambda width: best[-1][width][0]), []
    total = best[end][width][0]
    while end > 0:
        _, unit, end, width = best[end][width]
        units += [unit] if unit else []
    return total, [Unit(stem.inputs, (stem,)), *reversed(units)]


def _units(
    convs: list[Stored], start: int, width: int, sizes: collections.Counter[Path], is_late: bool
) -> Iterator[tuple[float, Unit, int]]:
    """Each unit that can begin here, with its cost and the number of convolutions that it takes."""
    if convs[start].inputs == width:
        yield _PLAIN, Unit(width, (convs[start],)), 1
    for count in range(2, min(_LONGEST, len(convs) - start) + 1):
        run = convs[start : start + count]
        inner = common(run)
        outer = (inner[:depth] for depth in range(1, len(inner) + 1))
        module = next((path for path in outer if sizes[path] == count), None)
        beside = [*convs[max(start - 1, 0) : start], *convs[start + count : start + count + 1]]
        is_cut = any(len(common([near, own])) > len(inner) for near in beside for own in run)
        nesting = _ACROSS_MODULES if is_cut else 0 if module else _OUTSIDE_A_MODULE
        for projection in [None, *(reversed(run) if is_late else run)]:
            unit = Unit(width, tuple(conv for conv in run if conv is not projection), projection, module)
            if (cost := _oddness(unit)) is not None:
                yield cost + nesting, unit, count


def _oddness(unit: Unit) -> float | None:
    """None if the shapes do not fit together."""
    first, *rest = unit.convs
    if not rest or first.inputs != unit.inputs or max(conv.size for conv in unit.convs) == 1:
        return None
    for before, conv in itertools.pairwise(unit.convs):
        groups, left = divmod(before.outputs, conv.inputs)
        if left or conv.outputs % groups or (groups > 1 and (conv.size == 1 or before.size > 1)):
            return None
    if unit.projection and (unit.projection.inputs, unit.projection.outputs) != (unit.inputs, unit.outputs):
        return None
    if not unit.projection and unit.outputs < unit.inputs:
        return None
    spatial = [conv.size > 1 for conv in unit.convs]
    if spatial == [True, True]:
        is_usual = first.outputs == unit.outputs or unit.inputs == unit.outputs
    else:
        is_usual = spatial == [False, True, False]
    if unit.projection and unit.projection.size > 1 and unit.inputs == unit.outputs:
        is_usual = False
    return 0.0 if is_usual else _UNUSUAL * len(unit.convs) if unit.module else _PASSED_OVER * len(unit.convs)


def _with_projections(units: list[Unit], convs: list[Stored]) -> list[Unit]:
    """Gives blocks the projections that were declared apart from them."""
    used = {layer for unit in units for layer in unit.layers}
    spare, found = [conv for conv in convs if conv not in used], []
    for unit in units:
        shape = (unit.inputs, unit.outputs)
        lacks = unit.is_block and not unit.projection and unit.inputs != unit.outputs
        if own := next((conv for conv in spare if lacks and (conv.inputs, conv.outputs) == shape), None):
            spare.remove(own)
        found.append(dataclasses.replace(unit, projection=own) if own else unit)
    return found


def _gates(layers: Sequence[Stored]) -> list[tuple[Stored, ...]]:
    """Pairs that narrow and widen again: dense layers, or 1x1 convolutions with a module to themselves."""
    sizes = collections.Counter(layer.path[:depth] for layer in layers for depth in range(len(layer.path)))
    found: list[tuple[Stored, ...]] = []
    for kind in ("dense", "conv"):
        for a, b in itertools.pairwise(layer for layer in layers if layer.kind == kind):
            narrows = a.size == b.size == 1 and b.inputs == a.outputs < a.inputs == b.outputs
            if narrows and (kind == "dense" or sizes[common([a, b])] == 2):
                found.append((a, b))
    return found


def _with_gates(units: list[Unit], gates: list[tuple[Stored, ...]]) -> list[Unit]:
    """A gate belongs to the block whose module holds it or, if every block has one, to the next in turn."""
    blocks = [unit for unit in units if unit.is_block]
    in_turn = [gate[0].inputs for gate in gates] == [block.outputs for block in blocks]
    owned = dict(zip(blocks, gates, strict=True)) if in_turn else {}
    for block, gate in itertools.product(blocks, gates):
        if block.module and gate[0].is_under(block.module) and gate[0].inputs == block.outputs:
            owned[block] = gate
    return [dataclasses.replace(unit, gate=owned.get(unit, ())) for unit in units]

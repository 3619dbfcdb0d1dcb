"""Long sums in parts. Each part has its own total, so the result never depends on the threads or their number."""

import math

import jax

from jaxres.backends.cpu.kernels.code import Code, Int, Pointer
from jaxres.backends.cpu.kernels.kernel import Kernel, parts, round_up

_TASKS, _BLOCK = 32, 2**14


def length(terms: int, bands: int, least: int, unit: int) -> int:
    """The terms in a part, where each part makes `bands` tasks. Shorter ones than `least` are not worth their total."""
    return round_up(parts(terms, max(min(parts(_TASKS, bands), terms // least), 1)), unit)


def total(totals: jax.Array) -> jax.Array:
    """The sum over the first axis. The last is whole vectors."""
    shape, size = totals.shape[1:], math.prod(totals.shape[1:])
    if len(totals) == 1:
        return totals.reshape(shape)
    found: jax.Array = _total(totals, out=[shape], tasks=parts(size, _BLOCK), count=len(totals), size=size)[0]
    return found


@Kernel
def _total(
    code: Code, task: Int, _: Pointer, totals: Pointer, out: Pointer, *, count: Int, size: Int
) -> None:
    first, values = task.block(_BLOCK, size)
    for k in code.across(values):
        out[first + k] = totals[first + k]
    for part in code.range(count, start=1):
        for k in code.across(values):
            out[first + k] += totals[part * size + first + k]

"""The end of a convolution in inference: batch norm, the shortcut and the ReLU, while its result is in cache."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxres.backends.cpu.kernels.code import Code, Int, Pointer
from jaxres.backends.cpu.kernels.kernel import routine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Finish:
    """`relu(y * gain + bias + shortcut)`."""

    gain: jax.Array
    bias: jax.Array
    shortcut: jax.Array | None
    relu: bool = dataclasses.field(metadata={"static": True})


class Steps(NamedTuple):
    """Which parts of a `Finish` a kernel is to do."""

    any: Any
    add: Any
    relu: Any


def operands(finish: Finish | None) -> tuple[list[jax.Array], Steps]:
    """The gain, the bias and the shortcut, with a stand-in for each that is absent, and the steps."""
    absent = jnp.zeros(1, jnp.float32)
    if finish is None:
        return [absent] * 3, Steps(False, False, False)
    shortcut = absent if finish.shortcut is None else finish.shortcut
    return [finish.gain, finish.bias, shortcut], Steps(True, finish.shortcut is not None, finish.relu)


@routine
def apply(code: Code, ends: tuple[Pointer, ...], pixels: Int, count: Int, stride: Int, steps: Steps) -> None:
    """Finishes `count` features of some pixels, in place."""
    y, shortcut, gain, bias = ends
    floor = (steps.relu > 0).choose(code.floats(0), code.floats(-math.inf))
    for row in code.range(pixels * stride, stride):
        for j in code.across(count):
            value = code.variable(y[row + j].times_plus(gain[j], bias[j]))
            with code.when(steps.add > 0):
                value.value += shortcut[row + j]
            y[row + j] = value.value.at_least(floor)

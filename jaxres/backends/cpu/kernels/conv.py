"""Convolution on the kernels: which of them takes which shape, and the gradient."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxres.backends.cpu.kernels import amx, direct, product, winograd
from jaxres.backends.cpu.kernels.finish import Finish
from jaxres.backends.cpu.kernels.kernel import parts, round_up, whole_vectors
from jaxres.backends.cpu.kernels.shapes import Pads, Pair, Window, window

_THIN = 4
"""With at most so many channels, as in a stem, a whole row of the window is read as one tap."""
_FEWEST_TILES = 24
"""Below this, transforming the kernel costs more than Winograd's method saves."""


def conv(
    x: jax.Array,
    kernel: jax.Array,
    stride: Pair,
    pads: Pads,
    dilation: Pair,
    then: Finish | None = None,
    bfloat16: bool = False,
) -> jax.Array:
    """NHWC by HWIO. Without `then`, it has a first-order gradient in reverse mode.

    With `bfloat16`, factors are rounded to bfloat16. Winograd's method magnifies that, so it rounds only for
    gradients. On AMX, a direct product in bfloat16 is faster than its forward pass.
    """
    if kernel.shape[2] != x.shape[-1]:
        return _grouped(x, kernel, stride, pads, dilation, then, bfloat16)
    features = kernel.shape[3]
    keeps_size = pads == tuple((d, d) for d in dilation)
    if kernel.shape[:2] == (3, 3) and stride == (1, 1) != dilation and keeps_size:
        return _dilated(x, kernel, dilation, then, bfloat16)
    if x.shape[-1] <= _THIN and dilation[1] == 1 and kernel.shape[1] > 1:
        x = lax.pad(x, jnp.float32(0), [(0, 0, 0), (0, 0, 0), (pads[1][0], pads[1][1], 0), (0, 0, 0)])
        pads = (pads[0], (0, 0))
    else:
        x, kernel = whole_vectors(x), whole_vectors(kernel, 2)
    kernel = whole_vectors(kernel)
    w = window(x.shape, kernel.shape[3], kernel.shape[:2], stride, pads, dilation)
    if then is None:
        return _conv(x, kernel, w, bfloat16)[..., :features]
    return _forward(x, kernel, w, bfloat16, jax.tree.map(whole_vectors, then))[..., :features]


def _dilated(
    x: jax.Array, kernel: jax.Array, dilation: Pair, then: Finish | None, bfloat16: bool
) -> jax.Array:
    """The pixels that one window reads form a coarser image, on which Winograd's method works."""
    (count, height, width, _), (down, across) = x.shape, dilation
    rows, columns = parts(height, down), parts(width, across)

    def apart(array: jax.Array) -> jax.Array:
        if array.ndim == 1:
            return array
        array = jnp.pad(array, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)])
        array = array.reshape(count, rows, down, columns, across, -1).transpose(0, 2, 4, 1, 3, 5)
        return array.reshape(count * down * across, rows, columns, -1)

    y = conv(apart(x), kernel, (1, 1), ((1, 1), (1, 1)), (1, 1), jax.tree.map(apart, then), bfloat16)
    y = y.reshape(count, down, across, rows, columns, -1).transpose(0, 3, 1, 4, 2, 5)
    return y.reshape(count, rows * down, columns * across, -1)[:, :height, :width]


def _grouped(
    x: jax.Array,
    kernel: jax.Array,
    stride: Pair,
    pads: Pads,
    dilation: Pair,
    then: Finish | None,
    bfloat16: bool,
) -> jax.Array:
    """One dense convolution after another. Narrow groups are joined, with a block-diagonal kernel."""
    height, width, channels, features = kernel.shape
    groups = x.shape[-1] // channels
    joined = math.gcd(groups, round_up(32, channels) // channels)
    blocks = kernel.reshape(height, width, channels, groups // joined, joined, -1)
    diagonal = jnp.eye(joined, dtype=bool)[None, None, None, :, None, :, None]
    kernels = jnp.where(diagonal, blocks.transpose(3, 0, 1, 2, 4, 5)[:, :, :, None], 0)
    kernels = kernels.reshape(len(kernels), height, width, joined * channels, -1)

    def apart(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array.reshape(*array.shape[:-1], len(kernels), -1), -2, 0)

    def one(own: tuple[jax.Array, jax.Array, Finish | None]) -> jax.Array:
        return conv(own[0], own[1], stride, pads, dilation, own[2], bfloat16)

    y = lax.map(one, (apart(x), kernels, jax.tree.map(apart, then)))
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], features)


def _is_thin(w: Window) -> bool:
    return bool(w.channels <= _THIN)


def _suits_winograd(w: Window) -> bool:
    plain = (w.taps_y, w.taps_x, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) == (3, 3, 1, 1, 1, 1)
    tiles = winograd.tiles(w)
    return plain and not _is_thin(w) and tiles >= _FEWEST_TILES and w.pixels >= 6 * tiles


def _forward(
    x: jax.Array, kernel: jax.Array, w: Window, bfloat16: bool, then: Finish | None = None
) -> jax.Array:
    if _suits_winograd(w) and not amx.takes(bfloat16):
        return winograd.forward(x, product.pack(kernel, x), w, then)
    w, run = _in_runs(w)
    taps = jnp.pad(kernel.reshape(w.taps, 1, run, -1), [(0, 0), (0, 0), (0, run % 2 * bfloat16), (0, 0)])
    return direct.forward(x, product.pack(taps, x, bfloat16=bfloat16), w, run, bfloat16, then)


def _in_runs(w: Window) -> tuple[Window, int]:
    return (w._replace(taps_x=1), w.taps_x * w.channels) if _is_thin(w) else (w, w.channels)


def _input_gradient(grad: jax.Array, kernel: jax.Array, w: Window, bfloat16: bool) -> jax.Array:
    if _is_thin(w):
        kernel = whole_vectors(kernel, 2)
        wide = w._replace(channels=kernel.shape[2])
        packed = product.pack(kernel, grad, True, bfloat16)
        return direct.input_gradient(grad, packed, wide, bfloat16)[..., : w.channels]
    back = w.backwards()
    if _suits_winograd(w):
        return winograd.forward(grad, product.pack(kernel, grad, True), back, turn=True, bfloat16=bfloat16)
    packed = product.pack(kernel, grad, True, bfloat16)
    if w.taps == w.stride_y == w.stride_x == 1:
        return direct.forward(grad, packed, back, w.features, bfloat16)
    return direct.input_gradient(grad, packed, w, bfloat16)


def _backward(
    w: Window, bfloat16: bool, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    if _suits_winograd(w):
        kernel_grad = winograd.kernel_gradient(x, grad, w, bfloat16)
    else:
        kernel_grad = direct.kernel_gradient(x, grad, *_in_runs(w), bfloat16)
    return _input_gradient(grad, kernel, w, bfloat16), kernel_grad.reshape(kernel.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv(x: jax.Array, kernel: jax.Array, w: Window, bfloat16: bool) -> jax.Array:
    return _forward(x, kernel, w, bfloat16)


_conv.defvjp(lambda x, kernel, w, bfloat16: (_forward(x, kernel, w, bfloat16), (x, kernel)), _backward)

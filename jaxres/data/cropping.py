"""Cutting windows out of decoded images on the host: by a kernel for many at once, or else by Pillow."""

import jax
import numpy as np

from jaxres.backends.cpu.kernels import machine, resample
from jaxres.data import windows
from jaxres.data.windows import Axis, Windows
from jaxres.preprocessing import Preprocessing
from jaxres.settings import Interpolation


def cut(
    images: list[np.ndarray], found: Windows, preprocessing: Preprocessing, out: np.ndarray, slots: np.ndarray
) -> None:
    """Writes each image's crop into its slot of `out`. What a window has outside its image is left to be filled."""
    left = np.ones(len(images), bool)
    if machine.vectors():
        rows, columns = (_taps(axis, preprocessing.interpolation) for axis in found)
        left = resample.resample(list(map(np.ascontiguousarray, images)), rows, columns, out, slots)
    for index in np.flatnonzero(left).tolist():
        out[slots[index]] = _by_pillow(images[index], one(found, index), preprocessing)


def one(found: Windows, index: int) -> Windows:
    """One image's window."""
    window: Windows = jax.tree.map(lambda rows: rows[index], found)
    return window


def resized(pixels: np.ndarray, size: tuple[int, int], preprocessing: Preprocessing) -> np.ndarray:
    """A whole image at another height and width."""
    out = np.empty((1, *size, pixels.shape[2]), np.uint8)
    cut([pixels], windows.whole(np.array([pixels.shape[:2]]), size), preprocessing, out, np.zeros(1, int))
    return np.asarray(out[0])


def prepare() -> None:
    """Compiles the kernel ahead of its first use."""
    if machine.vectors():
        resample.kernel()


def _taps(axis: Axis, interpolation: Interpolation) -> resample.Taps:
    """An image's taps do not depend on the other images, and those that it does not need have no weight."""
    reach = windows.FILTERS[interpolation][0] * axis.spread(interpolation)
    count = np.minimum(np.ceil(2 * reach), axis.side).astype(np.float32)
    first = np.minimum(
        np.maximum(np.floor(axis.centres - reach + 0.5), 0), axis.side.astype(np.float32) - count
    )
    numbers = np.arange(count.max(), dtype=np.float32)[:, None, None]
    weights = axis.weights(
        first + np.where(numbers < count, numbers, axis.side.astype(np.float32)), interpolation, np
    )
    return resample.Taps(
        count[:, 0].astype(np.int64), first.astype(np.int64), weights.astype(np.float32, "C", copy=False)
    )


def _by_pillow(pixels: np.ndarray, window: Windows, preprocessing: Preprocessing) -> np.ndarray:
    for axis in window:  # Each pass filters the first axis, and swaps it with the second.
        step, start = float(axis.step[0]), float(axis.centres.min())
        order = np.rint((axis.centres - start) / step).astype(int)
        top, count = max(start - step / 2, 0), int(order.max()) + 1
        box = (0, top, pixels.shape[1], min(top + count * step, len(pixels)))
        pixels = preprocessing.resize(pixels, (count, pixels.shape[1]), box)[order].swapaxes(0, 1)
    return pixels

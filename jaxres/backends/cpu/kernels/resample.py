"""Resizing many uint8 images in one call, which does not hold the interpreter's lock."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxres.backends.cpu.kernels import machine
from jaxres.backends.cpu.kernels.code import Code, Int, Pointer, Vector, transpose

_WORDS = 6
"""For each image: its address, that of its crop, its row's length, the values to read of it, and both taps."""


class Taps(NamedTuple):
    """A filter along one axis of some images. A new pixel is a weighted sum of consecutive old ones.

    Attributes:
        length: for each image, how many.
        first: images x new pixels: the first of them.
        weights: the largest length x images x new pixels, in float32.
    """

    length: np.ndarray
    first: np.ndarray
    weights: np.ndarray


def resample(
    images: list[np.ndarray], rows: Taps, columns: Taps, out: np.ndarray, slots: np.ndarray
) -> np.ndarray:
    """Fills `out[slots]`. All arrays are contiguous. Returns which images are left out, as narrower than a vector."""
    (height, width, bands), lanes = out.shape[1:], machine.lanes()
    left, right = columns.first.min(1), columns.first.max(1) + columns.length
    addresses, pitches = np.array([(own.ctypes.data, own.strides[0]) for own in images]).T
    narrow: np.ndarray = np.minimum((right - left) * bands, min(height, width * bands)) < lanes
    spans, crops = (right - left) * bands * ~narrow, out.ctypes.data + slots * out.strides[0]
    table = np.stack(
        [addresses + left * bands, crops, pitches, spans, rows.length, columns.length], 1, dtype=np.int64
    )
    between = np.empty(spans.max() * height, np.uint8)
    arrays = table, between, rows.first, rows.weights, columns.first - left[:, None], columns.weights
    kernel()(*(array.ctypes.data for array in arrays), len(images), height, width, bands)
    return narrow


@functools.cache
def kernel() -> Callable[..., None]:
    """It is compiled on the first call."""

    def write() -> str:
        code = Code(machine.lanes(), {})
        code.define("resample", [Pointer] * 6 + [Int] * 4, _resample)
        return "\n".join(code.module.values())

    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)(machine.load("resample", write))


def _resample(
    code: Code,
    table: Pointer,
    between: Pointer,
    first_rows: Pointer,
    row_weights: Pointer,
    first_columns: Pointer,
    column_weights: Pointer,
    count: Int,
    height: Int,
    width: Int,
    bands: Int,
) -> None:
    filter_rows = Pointer(code, code.define("filter_rows", [Pointer] * 4 + [Int] * 6, _filter_rows))
    for image in code.range(count):
        source, crop = (table.read(Pointer, image * _WORDS + word) for word in range(2))
        pitch, span, row_taps, column_taps = (table.read(Int, image * _WORDS + word) for word in range(2, 6))
        with code.when(span > 0):
            taps = (
                first_rows.step("i64", image * height),
                row_weights + image * height,
                row_taps,
                count * height,
            )
            filter_rows(source, between, *taps, height, code.integer(1), pitch, span)
            taps = (
                first_columns.step("i64", image * width),
                column_weights + image * width,
                column_taps,
                count * width,
            )
            filter_rows(between, crop, *taps, width * bands, bands, height, height)


def _filter_rows(
    code: Code,
    source: Pointer,
    target: Pointer,
    first: Pointer,
    weights: Pointer,
    taps: Int,
    between_taps: Int,
    rows: Int,
    bands: Int,
    pitch: Int,
    span: Int,
) -> None:
    """Makes `rows` new rows of `span` values, and writes them as columns, so a second call filters the other axis.

    `bands` consecutive rows are one pixel's. The last square of values overlaps the one before it.
    """
    lanes = code.lanes
    for row in code.across(rows):
        top = row.at_most(rows - lanes)
        pixels = [(top + lane).digits(bands) for lane in range(lanes)]
        starts = [(first.read(Int, pixel) * bands + band) * pitch for pixel, band in pixels]
        for column in code.across(span):
            left = column.at_most(span - lanes)
            sums = [code.variable(code.floats(0.5)) for _ in range(lanes)]
            for tap in code.range(taps):
                values, own = source.step("i8", tap * bands * pitch + left), weights + tap * between_taps
                for total, start, (pixel, _) in zip(sums, starts, pixels, strict=True):
                    total.value = _load(values.step("i8", start)).times_plus(own.spread(pixel), total.value)
            for lane, vector in enumerate(transpose([total.value for total in sums])):
                _store(vector, target.step("i8", (left + lane) * rows + top))


def _load(place: Pointer) -> Vector:
    code, octets = place.code, f"<{place.code.lanes} x i8>"
    return Vector(
        code, code.get(f"uitofp {octets} {code.get(f'load {octets}, {place}, align 1')} to {code.vector}")
    )


def _store(values: Vector, place: Pointer) -> None:
    """Rounds down, to between 0 and 255."""
    code, lanes = place.code, place.code.lanes
    words, octets = f"<{lanes} x i32>", f"<{lanes} x i8>"
    whole = code.get(f"fptosi {values} to {words}")
    for bound, value in (("smax", 0), ("smin", 255)):
        whole = code.get(
            f"call {words} @llvm.{bound}.v{lanes}i32({words} {whole}, {words} splat (i32 {value}))"
        )
    code.do(f"store {octets} {code.get(f'trunc {words} {whole} to {octets}')}, {place}, align 1")

"""Resizing many uint8 images in one call, which does not hold the interpreter's lock."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxres.backends.cpu.kernels import machine
from jaxres.backends.cpu.kernels.code import Code, Int, Pointer, Vector

_TILE, _WIDE = 16, 32
"""A tile's rows, and its columns unless there are fewer."""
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
    """Fills `out[slots]`. All arrays are contiguous. Returns which images are left out, as smaller than a tile."""
    height, width, bands = out.shape[1:]
    left, right = columns.first.min(1), columns.first.max(1) + columns.length
    addresses, pitches = np.array([(own.ctypes.data, own.strides[0]) for own in images]).T
    narrow: np.ndarray = np.minimum((right - left) * bands, min(height, width * bands)) < _TILE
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

    `bands` consecutive rows are one pixel's. The last tile of values overlaps the one before it.
    """
    places, tile = code.words(2 * _TILE), code.words(_TILE * _WIDE // 8)

    def tiles(width: int, top: Int) -> None:
        wide = code.widened(width)
        for column in wide.across(span):
            left = column.at_most(span - width)
            for row in wide.range(_TILE):
                values, own = (
                    source.step("i8", places.read(Int, row) + left),
                    weights + places.read(Int, _TILE + row),
                )
                total = wide.variable(wide.floats(0.5))
                for tap in wide.range(taps):
                    weight = wide.spread(code.get(f"load float, {own + tap * between_taps}"))
                    total.value = _floats(wide, values.step("i8", tap * bands * pitch)).times_plus(
                        weight, total.value
                    )
                _store(total.value, tile.step("i8", row * width))
            _store_turned(tile, width, target.step("i8", left * rows + top), rows)

    for start in code.range(rows, _TILE):
        top = start.at_most(rows - _TILE)
        for row in code.range(_TILE):
            pixel, band = (top + row).digits(bands)
            places.step("i64", row).write([(first.read(Int, pixel) * bands + band) * pitch])
            places.step("i64", _TILE + row).write([pixel])
        for width, fits in ((_WIDE, span >= _WIDE), (_TILE, span < _WIDE)):
            with code.when(fits):
                tiles(width, top)


def _floats(code: Code, place: Pointer) -> Vector:
    octets = f"<{code.lanes} x i8>"
    return Vector(
        code, code.get(f"uitofp {octets} {code.get(f'load {octets}, {place}, align 1')} to {code.vector}")
    )


def _store(values: Vector, place: Pointer) -> None:
    """Rounds down, to between 0 and 255."""
    code, lanes = values.code, values.code.lanes
    words, octets = f"<{lanes} x i32>", f"<{lanes} x i8>"
    whole = code.get(f"fptosi {values} to {words}")
    for bound, value in (("smax", 0), ("smin", 255)):
        whole = code.get(
            f"call {words} @llvm.{bound}.v{lanes}i32({words} {whole}, {words} splat (i32 {value}))"
        )
    code.do(f"store {octets} {code.get(f'trunc {words} {whole} to {octets}')}, {place}, align 1")


def _store_turned(tile: Pointer, width: int, target: Pointer, pitch: Int) -> None:
    """Writes each column of a tile of bytes as a row. Its squares are transposed side by side, as in `transpose`."""
    code, octets, half = tile.code, f"<{width} x i8>", _TILE // 2

    def shuffled(a: str, b: str, order: list[int]) -> str:
        numbers = ", ".join(f"i32 {number}" for number in order)
        return code.get(f"shufflevector {octets} {a}, {octets} {b}, <{len(order)} x i32> <{numbers}>")

    lines = [code.get(f"load {octets}, {tile.step('i8', row * width)}, align 1") for row in range(_TILE)]
    orders = [
        [i // _TILE * _TILE + start + i % _TILE // 2 + i % 2 * width for i in range(width)]
        for start in (0, half)
    ]
    for _ in range(_TILE.bit_length() - 1):
        lines = [shuffled(lines[i], lines[i + half], order) for i in range(half) for order in orders]
    for column in range(width):
        line, square = lines[column % _TILE], column // _TILE * _TILE
        own = shuffled(line, line, list(range(square, square + _TILE)))
        code.do(f"store <{_TILE} x i8> {own}, {target.step('i8', pitch * column)}, align 1")

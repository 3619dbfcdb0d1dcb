"""Which values are black and white in images that are not 8-bit: 16-bit and 32-bit integers, and floats."""

import dataclasses
from collections.abc import Sequence

import numpy as np

Range = tuple[float, float]
"""The values of black and of white."""

ENOUGH_IMAGES = 8
"""Fewer images may all be dark or flat by chance, so they get the usual range that holds them."""
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_RARE_WHITES = (511, 2047, 8191, 10000, 32767)
"""One of these is white only if the set reaches it."""
_OVERSHOOT = 0.1
"""Resampling leaves floats this far outside their range."""
_NO_DATA = (65535, 32767, -32768, -999, -9999, -99999, 2**31 - 1, -(2**31))
_LARGEST_FLOAT = 3e38
_SAMPLED_PIXELS = 4096
_LEAST_SHADES = 16


@dataclasses.dataclass(frozen=True)
class Extent:
    """The values of one image.

    Attributes:
        low: with `high`, its extremes, apart from `markers`.
        dim: the value that nine tenths of its pixels reach.
        bright: the value that all but 0.5% of its pixels stay within.
        markers: those of its values that often stand for a dead pixel or for no data.
        shades: how many different values a sample of its pixels has.
        whole: all are whole numbers.
        has_gaps: some are NaN or infinite.
    """

    dtype: np.dtype
    bands: int
    low: float
    high: float
    dim: float
    bright: float
    markers: frozenset[float]
    shades: int
    whole: bool
    has_gaps: bool

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Extent":
        """Of an array of height x width, or of height x width x bands."""
        values = pixels.ravel()
        if values.dtype.kind == "f":
            values = values[np.abs(values.astype(np.float64)) < _LARGEST_FLOAT]
        has_gaps = values.size < pixels.size
        values = values if values.size else np.zeros(1)
        markers = frozenset({float(values.min()), float(values.max())}.intersection(_NO_DATA))
        for marker in markers:
            values = values[values != marker] if (values != marker).any() else values
        sample = values[:: values.size // _SAMPLED_PIXELS | 1].astype(np.float64)
        return cls(
            dtype=pixels.dtype,
            bands=pixels.shape[2] if pixels.ndim == 3 else 1,
            low=float(values.min()),
            high=float(values.max()),
            dim=float(np.quantile(sample, 0.1, method="lower")),
            bright=float(np.quantile(sample, 0.995, method="lower")),
            markers=markers,
            shades=len(np.unique(sample)),
            whole=not (sample % 1).any(),
            has_gaps=has_gaps,
        )


def span(extents: Sequence[Extent]) -> Range:
    """The lowest and the highest value of some images. A marker that lies far from all others is no value."""
    low, high = min(own.low for own in extents), max(own.high for own in extents)
    is_shaded = any(own.shades >= _LEAST_SHADES for own in extents)
    reach = 2 * (high - low) if is_shaded else np.inf
    values = [marker for own in extents for marker in own.markers if low - reach <= marker <= high + reach]
    return min([low, *values]), max([high, *values])


def of_images(extents: Sequence[Extent]) -> Range:
    """The usual range that these images fill, such as 0 to 4095; or else that of their own values."""
    (low, high), whole = span(extents), all(own.whole for own in extents)
    are_floats, are_few = all(own.dtype.kind == "f" for own in extents), len(extents) < ENOUGH_IMAGES
    slack = 0 if whole else _OVERSHOOT
    if low < -slack * abs(high):
        return (-1, 1) if are_floats and 0.9 <= max(-low, high) <= 1 + slack else (low, max(high, low + 1e-6))
    reached = [white for white in _RARE_WHITES if 0.99 * white <= high <= white]
    if reached and not are_few and high - low > high / 8:
        return 0, reached[0]
    whites = _USUAL_WHITES if are_floats else _USUAL_WHITES[1:]
    if white := next((white for white in whites if high <= white * (1 + slack)), None):
        fills = high > white / 4 and (are_few or high - low > white / 8)
        if fills or high == low or (are_few and (whole or white == 1)):
            return 0, white
    return (low if high / 2 < low < high else 0), high


def exceeds(values: Range, within: Range) -> bool:
    """Whether some values lie too far outside a range to be on its scale."""
    margin = (within[1] - within[0]) / 4
    return values[0] < within[0] - margin or values[1] > within[1] + margin


def scaled(pixels: np.ndarray, within: Range | None) -> np.ndarray:
    """The image as uint8; without a range, by its own values. What lies outside is clipped, and NaN is black."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    low, high = within or of_images([Extent.of(pixels)])
    values = np.nan_to_num(pixels.astype(np.float64), nan=low).clip(low, high)
    if low == 0 and high in (511, 1023, 2047, 4095, 8191, 16383, 32767):
        # The highest 8 bits, which are the picture itself however it was widened to this depth.
        return (values * (256 / (high + 1))).astype(np.uint8)
    return np.round((values - low) * (255 / (high - low))).astype(np.uint8)


def text(within: Range, between: str = " to ") -> str:
    """Such as "0 to 4095"."""
    return between.join(f"{value:.8g}" for value in within)

"""The geometry of sliding windows, shared by convolutions and pools."""

from typing import Any

from jaxres.errors import JaxresError

Pair = int | tuple[int, int]
Size = tuple[int, int]
Pads = tuple[tuple[int, int], tuple[int, int]]
Padding = str | Pads
"""((top, bottom), (left, right)), or a rule: "symmetric" (PyTorch), "same" (TensorFlow) or "valid"."""


def pair(value: Pair) -> tuple[int, int]:
    """One number for both axes, or one for each."""
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def resolve(
    size: tuple[int, ...],
    kernel: Pair,
    stride: Pair,
    padding: Padding,
    dilation: Pair = 1,
    ceil: bool = False,
) -> Pads:
    """The explicit padding for a map of this (height, width).

    With `ceil`, the end is padded further so that a last, partial window counts, unless that window
    would start in the padding. Caffe and PyTorch both round this way.
    """
    pads = []
    for axis, (n, k, s, d) in enumerate(zip(size, pair(kernel), pair(stride), pair(dilation), strict=True)):
        span = (k - 1) * d + 1
        if isinstance(padding, str):
            totals = {"valid": 0, "symmetric": span - 1, "same": max((-(-n // s) - 1) * s + span - n, 0)}
            if padding not in totals:
                raise JaxresError(f"Unknown padding '{padding}'. Use one of {', '.join(totals)}.")
            before, after = totals[padding] // 2, totals[padding] - totals[padding] // 2
        else:
            before, after = padding[axis]
        if ceil:
            last_start = -(-(n + before + after - span) // s) * s
            if last_start < n + before:
                after = last_start + span - n - before
        pads.append((before, after))
    return pads[0], pads[1]


def out_size(
    size: tuple[Any, ...],
    kernel: Pair,
    stride: Pair,
    padding: Padding,
    dilation: Pair = 1,
    ceil: bool = False,
) -> tuple[Any, ...]:
    """The output's (height, width), unknown where the input's is."""
    if None in size:
        return (None, None)
    pads = resolve(size, kernel, stride, padding, dilation, ceil)
    axes = zip(size, pads, pair(kernel), pair(stride), pair(dilation), strict=True)
    out = tuple((n + sum(pad) - (k - 1) * d - 1) // s + 1 for n, pad, k, s, d in axes)
    if min(out) < 1:
        raise JaxresError(
            f"The image is too small for this network: a map of {size[0]}x{size[1]} reaches a window of "
            f"{kernel}. Use a larger --size."
        )
    return out

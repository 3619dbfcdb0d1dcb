"""A Keras model's input. The layers that only prepare the image become the model's preprocessing."""

import dataclasses
import operator
import typing

import numpy as np

from jaxres.formats.common.composer import decimal, require
from jaxres.formats.dialects.dialect import Conventions
from jaxres.formats.keras import rules, wiring
from jaxres.formats.keras.call import Call, Pixels
from jaxres.formats.keras.names import Config
from jaxres.preprocessing import Preprocessing
from jaxres.settings import Interpolation

_SHAPES = ("batch_shape", "batch_input_shape", "build_input_shape", "input_shape")
_ALL, _REVERSED = ({"start": None, "stop": None, "step": step} for step in (None, -1))


def untouched(bands: int) -> Pixels:
    """The image as the model gets it."""
    return Pixels(tuple((band, 1.0, 0.0) for band in range(bands)))


def has_channels_first(layers: list[Config]) -> bool:
    """Whether the first convolution or pool takes its channels first."""
    windowed = (layer["config"] for layer in layers if layer["class_name"].endswith("2D"))
    config: Config = next((c for c in windowed if "data_format" in c or "dim_ordering" in c), {})
    return config.get("data_format") == "channels_first" or config.get("dim_ordering") == "th"


def shape(model: Config, layers: list[Config], first: bool) -> tuple[tuple[int, int] | None, int]:
    """The input's height and width, unless they are free, and its channels."""
    places = (layers[0]["config"], model["config"], model.get("build_config"))
    configs = [place for place in places if isinstance(place, dict)]
    found = wiring.plain(next((c[name] for c in configs for name in _SHAPES if c.get(name)), None))
    require(found, "it does not state the shape of its input")
    require(len(found) == 4 and found[1 if first else 3], f"its input of shape {found} is no batch of images")
    height, width, bands = (*found[2:], found[1]) if first else found[1:]
    size = (operator.index(height), operator.index(width)) if height and width else None
    return size, operator.index(bands)


def prepare(call: Call) -> Pixels | None:
    """The image after a call, if that is one that `Preprocessing` can stand for."""
    if not call.tensors or not all(isinstance(x, Pixels) for x in call.tensors):
        return None
    x: Pixels = call.tensors[0]
    if call.kind == "Stack" and {(y.rank, y.geometry == x.geometry) for y in call.tensors} == {(3, True)}:
        require(call.config["axis"] in ((1,) if call.first else (-1, 3)), "the new axis is not the channels'")
        return dataclasses.replace(x, bands=tuple(y.bands[0] for y in call.tensors), rank=4)
    if x.rank != 4 or len(call.tensors) > 1:
        return None
    if call.kind == "GetItem":
        return _select(x, call.config.get("slice_spec") or call.arguments[1], call.first)
    if call.kind == "Resizing":
        method = call.config["interpolation"]
        require(method in typing.get_args(Interpolation), f"jaxres has no {method} interpolation")
        require(not call.config.get("pad_to_aspect_ratio"), "the image is padded")
        size = (call.pair("height")[0], call.pair("width")[0])
        squash = not call.config.get("crop_to_aspect_ratio")
        geometry = {"size": size, "crop": 1.0, "squash": squash, "interpolation": method}
        return dataclasses.replace(x, geometry=geometry)
    if affine := rules.affine(call):
        gains, shifts = (np.broadcast_to(values, len(x.bands)).tolist() for values in affine)
        changes = zip(x.bands, gains, shifts, strict=True)
        return dataclasses.replace(x, bands=tuple((b, f * g, o * g + s) for (b, f, o), g, s in changes))
    return None


def conventions(pixels: Pixels, usual: Preprocessing, size: tuple[int, int]) -> Conventions:
    """The preprocessing that the model's first layers do, or else the usual one."""
    bands = len(pixels.bands)
    usual = usual.for_bands(bands).replace(**{"size": size, **pixels.geometry})
    if pixels.bands == untouched(bands).bands:
        return Conventions(preprocessing=usual, assumed={"mean": ""})

    order, gains, shifts = zip(*pixels.bands, strict=True)
    require(order in (tuple(range(bands)), (2, 1, 0)), f"it takes the image's channels in the order {order}")
    require(min(gains) > 0, "it multiplies the image by a number that is not positive")
    with np.errstate(all="ignore"):
        stated = usual.replace(
            mean=tuple(decimal(-shift / gain) + 0.0 for gain, shift in zip(gains, shifts, strict=True)),
            std=tuple(decimal(1 / gain) for gain in gains),
            channels="bgr" if order == (2, 1, 0) else {1: "gray", 3: "rgb"}.get(bands, "raw"),
        )
    sensible = np.isfinite(stated.mean + stated.std).all() and min(stated.std) > 0
    require(sensible, "its input's scale is absurd")
    assumed = {"mean": "", "std": "its first layers get 0-255 pixels, and the mean and std stand in for them"}
    return Conventions(preprocessing=stated, assumed=assumed)


def _select(x: Pixels, index: typing.Any, first: bool) -> Pixels | None:
    """One channel of the image, or all in reverse."""
    match index, first:
        case ([start, chosen], False) if start is ...:
            pass
        case ([a, b, c, chosen], False) if a == b == c == _ALL:
            pass
        case ([start, chosen, *rest], True) if start == _ALL and all(r in (..., _ALL) for r in rest):
            pass
        case _:
            return None
    if isinstance(chosen, int):
        return dataclasses.replace(x, bands=(x.bands[chosen],), rank=3)
    return dataclasses.replace(x, bands=x.bands[::-1]) if chosen == _REVERSED else None

"""What a Caffe network says about its input, and the custom where it says nothing."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxres import files
from jaxres.errors import some
from jaxres.formats import hints as apply_hints
from jaxres.formats.caffe import wiring
from jaxres.formats.caffe.parser import Layer, Net
from jaxres.formats.common.composer import decimal, require
from jaxres.formats.dialects.dialect import Conventions
from jaxres.formats.dialects.tf_conventions import CAFFE_INPUT
from jaxres.preprocessing import Preprocessing
from jaxres.settings import Channels, Hints

_BGR = "the channels are in BGR order, as Caffe reads images"
_RGB = "the channels are in RGB order: its first mean is above its last, as red is above blue in photos"
_GROUPS = ("transform_param", "data_param", "image_data_param")  # Old files transform in the last two.


def stated_size(nets: list[Net]) -> tuple[int, int] | None:
    """The input's height and width, from the first of the networks that states them."""
    sizes = (size for net in nets for size in _sizes(net))
    return next(((size[0], size[1]) for size in sizes if len(size) == 2 and all(size)), None)


def conventions(
    nets: list[Net], size: tuple[int, int], bands: int, self_normalising: bool, hints: Hints
) -> Conventions:
    """The preprocessing of the first data layer that transforms its images, or else the custom.

    A network is `self_normalising` if it starts with a batch norm, which takes the place of a mean.
    """
    custom = CAFFE_INPUT.replace(size=size, crop=0.875 if min(size) > 64 else 1.0).for_bands(bands)
    order = {"channels": _BGR} if bands == 3 else {}
    layer = next((layer for net in nets for layer in _sources(net) if _transform(layer) is not None), None)
    if layer is None:
        unshifted = custom.replace(mean=(0.0,) * bands)
        # The assumption about the mean names the channel order too, but goes once a mean is given.
        assumed = order if _gives_mean(hints) else {"mean": ""}
        return Conventions(preprocessing=unshifted if self_normalising else custom, assumed=assumed)

    transform, assumed = _transform(layer), order
    require(transform.scale > 0, f"its input scale is {transform.scale}")
    mean = tuple(map(decimal, getattr(transform, "mean_value", ()))) or (0.0,)
    require(len(mean) in (1, bands), f"it states {len(mean)} means for {bands} channels")
    # Stated means are in the order of the network's channels, whichever the user says that is.
    shows_rgb = len(mean) == 3 and mean[0] > mean[2]
    is_rgb = hints.channels == "rgb" if hints.channels else shows_rgb
    channels: Channels = "rgb" if bands == 3 and is_rgb else custom.channels
    assumed |= {"channels": _RGB} if shows_rgb else {}
    std = decimal(1 / decimal(transform.scale))
    stated = custom.replace(mean=mean * (bands // len(mean)), std=(std,) * bands, channels=channels)
    if transform.mean_file and not _gives_mean(hints):
        name = re.split(r"[/\\]", str(transform.mean_file))[-1]  # The rest is a folder of another machine.
        if with_image := _with_mean_file(stated, name, [net.path.parent for net in nets]):
            stated = with_image
        else:
            stated = stated.replace(mean=custom.mean[:: -1 if channels == "rgb" else 1])
            assumed["mean_image"] = f"its mean file {name}, which is not beside it, has ImageNet's means"
    if channels == "bgr" and stated.mean[0] > stated.mean[2]:
        assumed["channels"] += ", although its first mean is above its last, which suggests RGB"
    resized = layer.settings("image_data_param")
    if resized.new_height >= size[0] and resized.new_width * size[0] == resized.new_height * size[1]:
        stated = stated.replace(crop=max(size[0] / resized.new_height, 0.1), squash=True)
    if strangers := [name for name in layer.strangers if name.endswith("transform_param")]:
        assumed["std"] = f"{some(strangers, 3)}, which Caffe itself lacks, leaves test images as they are"
    return Conventions(preprocessing=stated, assumed=assumed)


def _gives_mean(hints: Hints) -> bool:
    return bool(hints.mean or hints.mean_image or hints.standardize)


def _with_mean_file(stated: Preprocessing, name: str, folders: list[files.Path]) -> Preprocessing | None:
    """A mean file has the size of the stored images, so it also tells how much of them the crop keeps."""
    found = (path for folder in folders for path in files.children(folder) if path.name == name)
    path = next(found, None)
    if path is None:
        return None
    image = apply_hints.read_mean_image(path, stated.channels == "bgr")
    require(image.shape[-1] == stated.bands, f"its mean file {name} does not have {stated.bands} channels")
    crop = float(np.clip(min(stated.size) / min(image.shape[:2]), 0.1, 1))
    return stated.replace(mean_image=image, mean=tuple(np.mean(image, (0, 1), float).tolist()), crop=crop)


def _sources(net: Net) -> list[Layer]:
    return [layer for layer in wiring.active(net) if not layer.message.bottom]


def _transform(layer: Layer) -> Any:
    """The settings that transform a data layer's images, if it has any."""
    for name in _GROUPS:
        group = layer.settings(name)
        stated = (field.name for field, _ in group.ListFields())
        if any(not field.startswith("new_") for field in stated):
            return group
    return layer.settings(_GROUPS[0]) if layer.kind in ("data", "imagedata") else None


def _sizes(net: Net) -> Iterator[tuple[int, ...]]:
    yield tuple(net.message.input_dim[2:4])
    yield from (tuple(shape.dim[2:]) for shape in net.message.input_shape)
    for layer in _sources(net):
        yield from (tuple(shape.dim[2:]) for shape in layer.settings("input_param").shape)
        yield from ((layer.settings(name).crop_size,) * 2 for name in _GROUPS)
        images, memory = layer.settings("image_data_param"), layer.settings("memory_data_param")
        yield from ((images.new_height, images.new_width), (memory.height, memory.width))

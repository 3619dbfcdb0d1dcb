"""What the ResNets of TensorFlow 1 share: the names of their variables, their inputs and their classes."""

import dataclasses
from typing import Any

from jaxres.formats import hub
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.dialects.dialect import Conventions
from jaxres.preprocessing import Preprocessing

CAFFE_INPUT = Preprocessing(mean=(103.0626, 115.9029, 123.1516), std=(1.0,) * 3, channels="bgr")
"""The channel means of He et al.'s mean image."""
VGG_INPUT = Preprocessing(mean=(123.68, 116.78, 103.94), std=(1.0,) * 3)
INCEPTION_INPUT = Preprocessing((299, 299), squash=True, mean=(127.5,) * 3, std=(127.5,) * 3)
CIFAR_INPUT = Preprocessing((32, 32), crop=1.0, standardize=True)

LARGE_STEM = {"stem_stride": 2, "stem_pool": "same"}
SMALL_STEM: dict[str, Any] = {"stem_stride": 1, "stem_pool": None}


def stated(tensors: Tensors, preprocessing: Preprocessing, wiring: str = "", **options: Any) -> Conventions:
    """The conventions of a network with batch norm and projections. `wiring` is assumed, and shown."""
    assumed = ({"dialect": wiring} if wiring else {}) | {"mean": f"the input is {preprocessing}"}
    options = {"shortcut": "conv", **options}
    imagenet = options.get("stem_stride") != 1
    return with_background(Conventions(options, preprocessing, imagenet=imagenet, assumed=assumed), tensors)


def with_background(conventions: Conventions, tensors: Tensors) -> Conventions:
    """Names the classes of a head of 1,001, as TensorFlow's ImageNet records count from 1."""
    head = tensors.get("params/head/kernel")
    if conventions.classes or not conventions.imagenet or not head or head.shape[-1:] != (1001,):
        return conventions
    names = hub.imagenet_names()
    noted = conventions.assuming(classes="class 0 is an unused background, and ImageNet's 1,000 follow")
    return dataclasses.replace(noted, classes=["background", *names] if names else None)

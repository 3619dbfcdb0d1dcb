"""The input that a network from TensorFlow or Keras usually takes, by the names of its layers."""

import re
from collections.abc import Iterable
from typing import Any

from jaxres.formats.dialects.keras_applications import CAFFE_MODE, TF_MODE
from jaxres.formats.dialects.tf_conventions import INCEPTION_INPUT, VGG_INPUT
from jaxres.preprocessing import Preprocessing

_HOME_MADE = Preprocessing(mean=(0.0,) * 3, std=(255.0,) * 3, crop=1.0, squash=True)
_WHOLE: dict[str, Any] = {"crop": 1.0, "squash": True}
# A name that marks each published network, and what its own code does. The first that is found counts.
_PUBLISHED = {
    # Teachable Machine's head, as TensorFlow.js names it, and the code that comes with its export.
    r"dense_Dense1": TF_MODE.replace(crop=1.0, interpolation="lanczos"),
    # Keras's applications.
    r"conv2_block1_preact_\w+": TF_MODE,
    r"conv2_block1_concat": Preprocessing(**_WHOLE),
    r"conv2_block1_3_(bn|conv)|res2a_branch2a": CAFFE_MODE,
    r"block35_1_conv": TF_MODE.replace(size=(299, 299)),
    r"block14_sepconv2|mixed10": TF_MODE.replace(size=(299, 299), **_WHOLE),
    r"conv_pw_13|expanded_conv_depthwise_BN": TF_MODE.replace(**_WHOLE),
    # Caffe's SqueezeNet, as Azure's Custom Vision exports it.
    r"fire9_squeeze1x1": CAFFE_MODE.replace(**_WHOLE),
    # TF-slim's scopes.
    r"resnet_v1_\d+|vgg_1[69]": VGG_INPUT,
    r"Mobilenet(V\d|EdgeTPU)|InceptionV[12]": INCEPTION_INPUT.replace(size=(224, 224)),
    r"resnet_v2_\d+|Inception(V[34]|ResnetV2)": INCEPTION_INPUT,
}


def of_tensorflow(names: Iterable[str]) -> Preprocessing:
    """The published network's preprocessing, if a part of a name shows one; otherwise pixels from 0 to 1."""
    parts = "\n".join({part for name in names for part in re.split(r"[/:;]", name)})
    found = (usual for mark, usual in _PUBLISHED.items() if re.search(rf"(?m)^({mark})(_\d+)?$", parts))
    return next(found, _HOME_MADE)

"""ry/tensorflow-resnet: He et al.'s Caffe weights, converted, and its network for CIFAR.

The conversion changed the padding and the epsilon, so its files have two readings. "ry" computes what they
computed in TensorFlow, and suits whatever was trained further there. "ry-caffe" is the network in which the
released weights were trained, but for the bias of ResNet-50's first convolution, which the files lack.
"""

import dataclasses
from typing import Any

from jaxres.formats.dialects import tf_conventions as tf
from jaxres.formats.dialects.dialect import BLOCK, NORM_LEAVES, Dialect

_UNIT = "scale{stage}/block{block}"
_AS_RUN: dict[str, Any] = {"stride": "v1", "padding": "same", "epsilon": 1e-3}
_SCOPES = {
    "scale1": "stem/@",
    **{f"{_UNIT}/{letter}": f"{BLOCK}/@{n}" for letter, n in zip("abcAB", "12312", strict=True)},
    f"{_UNIT}/shortcut": f"{BLOCK}/shortcut/@",
}

# A convolution shares its scope with its norm. Its ending leaves the slash on, which tells them apart.
AS_RUN = Dialect(
    name="ry",
    anchor="scale1/weights",
    layers={
        **{f"{scope}/": path.replace("@", "conv") for scope, path in _SCOPES.items()},
        **{scope: path.replace("@", "norm") for scope, path in _SCOPES.items()},
        "fc/": "head",
    },
    leaves={"weights": "kernel", "biases": "bias", **NORM_LEAVES},
    first={"stage": 2, "block": 1},
    conventions=lambda _, tensors: tf.stated(
        tensors,
        tf.CAFFE_INPUT.replace(crop=1.0),
        "the weights run as in TensorFlow (SAME padding, epsilon 1e-3); 'ry-caffe' runs them as Caffe trained them",
        **tf.LARGE_STEM,
        **_AS_RUN,
    ),
)

AS_TRAINED = dataclasses.replace(
    AS_RUN,
    name="ry-caffe",
    conventions=lambda _, tensors: tf.stated(
        tensors, tf.CAFFE_INPUT, stride="v1", stem_stride=2, stem_pool="ceil"
    ),
)

CIFAR = dataclasses.replace(
    AS_RUN,
    name="ry-cifar",
    anchor="scale1/block1/A/weights",
    first={"block": 1},
    conventions=lambda _, tensors: tf.stated(tensors, tf.CIFAR_INPUT, **tf.SMALL_STEM, **_AS_RUN),
)

# On a CIFAR file all three know the same names, and only there does the first one's anchor exist.
DIALECTS = (CIFAR, AS_RUN, AS_TRAINED)

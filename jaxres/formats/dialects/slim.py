"""TF-slim's resnet_v1 and resnet_v2. Both halve the map in the last unit of a stage."""

from jaxres.formats.dialects import tf_conventions as tf
from jaxres.formats.dialects.dialect import Dialect
from jaxres.preprocessing import Preprocessing

_V1, _V2 = (f"block{{stage}}/unit_{{block}}/bottleneck_v{version}" for version in (1, 2))
_LEAVES = {"/weights": "kernel", "/biases": "bias", **tf.NORM_LEAVES}
_WIRING = "the network is wired as slim's is by default; for an output_stride, restore into jaxres.create's"
# The released weights need this, although slim's own table gives resnet_v2 the input of VGG.
_INCEPTION_INPUT = Preprocessing((299, 299), squash=True, mean=(127.5,) * 3, std=(127.5,) * 3)

V1 = Dialect(
    name="slim-v1",
    anchor="block1/unit_1/bottleneck_v1/conv1/weights",
    layers={
        "conv1": "stem/conv",
        "conv1/BatchNorm": "stem/norm",
        _V1 + "/conv{conv}": tf.BLOCK + "/conv{conv}",
        _V1 + "/conv{conv}/BatchNorm": tf.BLOCK + "/norm{conv}",
        _V1 + "/shortcut": tf.BLOCK + "/shortcut/conv",
        _V1 + "/shortcut/BatchNorm": tf.BLOCK + "/shortcut/norm",
        "logits": "head",
    },
    leaves=_LEAVES,
    first={"block": 1},
    conventions=lambda _, tensors: tf.stated(tensors, tf.VGG_INPUT, _WIRING, stride="end", **tf.LARGE_STEM),
)

V2 = Dialect(
    name="slim-v2",
    anchor="block1/unit_1/bottleneck_v2/conv1/weights",
    layers={
        "conv1": "stem/conv",
        _V2 + "/preact": tf.BLOCK + "/norm1",
        _V2 + "/conv{conv}": tf.BLOCK + "/conv{conv}",
        _V2 + "/conv1/BatchNorm": tf.BLOCK + "/norm2",
        _V2 + "/conv2/BatchNorm": tf.BLOCK + "/norm3",
        _V2 + "/shortcut": tf.BLOCK + "/shortcut/conv",
        "postnorm": "norm",
        "logits": "head",
    },
    leaves=_LEAVES,
    first={"block": 1},
    conventions=lambda _, tensors: tf.stated(
        tensors, _INCEPTION_INPUT, _WIRING, preact=True, stride="end", **tf.LARGE_STEM
    ),
)

DIALECTS = (V1, V2)

"""TF-slim's resnet_v1 and resnet_v2. Both halve the map in the last unit of a stage."""

from jaxres.formats.dialects import tf_conventions as tf
from jaxres.formats.dialects.dialect import BLOCK, SLIM_LEAVES, Dialect

_V1, _V2 = (f"block{{stage}}/unit_{{block}}/bottleneck_v{version}" for version in (1, 2))
_WIRING = "the network is wired as slim's is by default"

V1 = Dialect(
    name="slim-v1",
    anchor="block1/unit_1/bottleneck_v1/conv1/weights",
    layers={
        "conv1": "stem/conv",
        "conv1/BatchNorm": "stem/norm",
        _V1 + "/conv{conv}": BLOCK + "/conv{conv}",
        _V1 + "/conv{conv}/BatchNorm": BLOCK + "/norm{conv}",
        _V1 + "/shortcut": BLOCK + "/shortcut/conv",
        _V1 + "/shortcut/BatchNorm": BLOCK + "/shortcut/norm",
        "logits": "head",
    },
    leaves=SLIM_LEAVES,
    first={"block": 1},
    conventions=lambda _, tensors: tf.stated(tensors, tf.VGG_INPUT, _WIRING, stride="end", **tf.LARGE_STEM),
)

V2 = Dialect(
    name="slim-v2",
    anchor="block1/unit_1/bottleneck_v2/conv1/weights",
    layers={
        "conv1": "stem/conv",
        _V2 + "/preact": BLOCK + "/norm1",
        _V2 + "/conv{conv}": BLOCK + "/conv{conv}",
        _V2 + "/conv1/BatchNorm": BLOCK + "/norm2",
        _V2 + "/conv2/BatchNorm": BLOCK + "/norm3",
        _V2 + "/shortcut": BLOCK + "/shortcut/conv",
        "postnorm": "norm",
        "logits": "head",
    },
    leaves=SLIM_LEAVES,
    first={"block": 1},
    # The released weights need this input, although slim's own table gives resnet_v2 that of VGG.
    conventions=lambda _, tensors: tf.stated(
        tensors, tf.INCEPTION_INPUT, _WIRING, preact=True, stride="end", **tf.LARGE_STEM
    ),
)

DIALECTS = (V1, V2)

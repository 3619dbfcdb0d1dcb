"""Big Transfer's npz files: pre-activation ResNets with group norm and standardised weights."""

from collections.abc import Mapping

from jaxres.entry import Entry
from jaxres.formats.common.tensor_file import TensorFile
from jaxres.formats.dialects.dialect import Conventions, Dialect
from jaxres.preprocessing import Preprocessing

_UNIT, _BLOCK = "block{stage}/unit{block}", "stage{stage}/block{block}"


def _conventions(file: TensorFile, tensors: Mapping[str, Entry]) -> Conventions:
    preprocessing = Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3)
    # The authors' epsilon. timm runs its copies of these weights with 1e-8.
    options = {"preact": True, "norm": "group", "standardize_weights": 1e-10, "stem_pool": "zeros"}
    return Conventions(options, preprocessing, assumed={"mean": f"the input is {preprocessing}"})


DIALECTS = (
    Dialect(
        name="big-transfer",
        anchor="root_block/standardized_conv2d/kernel",
        layers={
            "root_block/standardized_conv2d": "stem/conv",
            _UNIT + "/a/group_norm": _BLOCK + "/norm1",
            _UNIT + "/a/standardized_conv2d": _BLOCK + "/conv1",
            _UNIT + "/b/group_norm": _BLOCK + "/norm2",
            _UNIT + "/b/standardized_conv2d": _BLOCK + "/conv2",
            _UNIT + "/c/group_norm": _BLOCK + "/norm3",
            _UNIT + "/c/standardized_conv2d": _BLOCK + "/conv3",
            _UNIT + "/a/proj/standardized_conv2d": _BLOCK + "/shortcut/conv",
            "group_norm": "norm",
            "head/conv2d": "head",
        },
        leaves={"/kernel": "kernel", "/bias": "bias", "/gamma": "scale", "/beta": "bias"},
        first={"block": 1},
        conventions=_conventions,
    ),
)

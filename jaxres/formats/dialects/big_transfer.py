"""Big Transfer's npz files: pre-activation ResNets with group norm and standardised weights."""

from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect
from jaxres.preprocessing import Preprocessing

_UNIT = "block{stage}/unit{block}"
_PARTS = {"a": 1, "b": 2, "c": 3}


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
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
            **{f"{_UNIT}/{part}/group_norm": f"{BLOCK}/norm{n}" for part, n in _PARTS.items()},
            **{f"{_UNIT}/{part}/standardized_conv2d": f"{BLOCK}/conv{n}" for part, n in _PARTS.items()},
            _UNIT + "/a/proj/standardized_conv2d": BLOCK + "/shortcut/conv",
            "group_norm": "norm",
            "head/conv2d": "head",
        },
        leaves={"/kernel": "kernel", "/bias": "bias", "/gamma": "scale", "/beta": "bias"},
        first={"block": 1},
        conventions=_conventions,
    ),
)

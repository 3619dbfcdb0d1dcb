"""The layers that TensorFlow spells with several operators, each joined into one."""

from collections.abc import Mapping
from typing import Any

from jaxres.formats.onnx.reader import Operator

Pattern = Any
"""A name, which stands for any tensor, and the same one each time; or an operator's kinds and its inputs."""

_ADD, _DIVIDE = "Add AddV2", "RealDiv Div"
_COMMUTING = ("Add", "AddV2", "Mul")
_VARIANCE = (_ADD, "variance", "epsilon")
_INVERSE = ("Rsqrt", _VARIANCE)
_UNIFORM = ("RandomUniform", "shape")
_NOISES = (_UNIFORM, (_ADD, ("Mul", _UNIFORM, "range"), "low"))
_KEPT = [("GreaterEqual", noise, "rate") for noise in _NOISES]
_MASKS = [*(("Floor", (_ADD, noise, "keep")) for noise in _NOISES), *(("Cast", kept) for kept in _KEPT)]
_BLOCKS = ("SpaceToBatchND", "x", "block", "paddings")
# Each layer's kind, its inputs, and its spellings.
_LAYERS: list[tuple[str, str, list[Pattern]]] = [
    (
        "UnfusedBatchNorm",
        "x scale offset mean variance epsilon",
        [
            *(
                (_ADD, ("Mul", "x", gain), shift)
                for gain in (("Mul", _INVERSE, "scale"), _INVERSE)
                for shift in (("Sub", "offset", ("Mul", "mean", gain)), ("Mul", ("Neg", "mean"), gain))
            ),
            (_DIVIDE, ("Sub", "x", "mean"), ("Sqrt", _VARIANCE)),
            (_DIVIDE, ("Mul", ("Sub", "x", "mean"), "scale"), ("Sqrt", _VARIANCE)),
            ("Mul", ("Sub", "x", "mean"), _INVERSE),
        ],
    ),
    (
        "Identity",  # Dropout.
        "x",
        [
            *(("Mul", (f"Mul {_DIVIDE}", "x", "factor"), mask) for mask in _MASKS),
            *(("Select SelectV2", kept, (f"Mul {_DIVIDE}", "x", "factor"), "zero") for kept in _KEPT),
        ],
    ),
    *(
        (
            f"Dilated{kind}",
            "x kernel block paddings crops",
            [("BatchToSpaceND", (kind, _BLOCKS, "kernel"), "_", "crops")],
        )
        for kind in ("Conv2D", "DepthwiseConv2dNative")
    ),
]


def joined(operators: list[Operator]) -> list[Operator]:
    """The operators, with a layer in place of the last one of each spelling. Its other ones stay, unread."""
    makers = {operator.name: operator for operator in operators}
    spellings = [(kind, inputs, pattern) for kind, inputs, patterns in _LAYERS for pattern in patterns]

    def replaced(operator: Operator) -> Operator:
        for kind, inputs, pattern in spellings:
            if found := _match(pattern, operator.name, makers, {}):
                inner = makers[operator.inputs[0]] if kind.startswith("Dilated") else operator
                reads = tuple(found.get(name, "") for name in inputs.split())
                return Operator(inner.name, kind, reads, operator.outputs, inner.attributes)
        return operator

    return list(map(replaced, operators))


def _match(
    pattern: Pattern, tensor: str, makers: Mapping[str, Operator], bound: dict[str, str]
) -> dict[str, str] | None:
    """The tensor of each name, if the pattern fits."""
    if isinstance(pattern, str):
        return {**bound, pattern: tensor} if bound.get(pattern, tensor) == tensor else None
    (kinds, *parts), maker = pattern, makers.get(tensor)
    if not maker or maker.kind not in kinds.split() or len(maker.inputs) != len(parts):
        return None
    for inputs in (maker.inputs, maker.inputs[::-1])[: 1 + (maker.kind in _COMMUTING)]:
        found: dict[str, str] | None = bound
        for part, name in zip(parts, inputs, strict=True):
            found = None if found is None else _match(part, name, makers, found)
        if found is not None:
            return found
    return None

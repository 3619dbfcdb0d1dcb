"""ONNX's activations, sums and products."""

import math
from typing import Any

import numpy as np

from jaxres import layers
from jaxres.formats.common.composer import decimal, require
from jaxres.formats.onnx.call import Call, Feature, Rule, feature

# ONNX had no GELU before opset 20. It is x * (1 + erf(x / sqrt(2))) / 2, with its factors in any order.
_ERF, _GELU = "Erf", "1 + Erf"
_SOFTPLUS, _MISH = "Softplus", "Tanh of Softplus"  # Likewise, Mish came with opset 18.


def _activate(call: Call, x: Feature, kind: str, **settings: Any) -> Feature:
    return x.but(node=call.net.add(call.name, layers.Activation(kind, **settings), [x.node]))


def _plain(call: Call) -> Feature:
    require(call.get("alpha", 1) == 1, "alpha is not 1")
    require(call.get("approximate", "none") == "none", "it is approximated")
    return _activate(
        call, call.x, {"Swish": "silu", "HardSwish": "hard_swish"}.get(call.kind, call.kind.lower())
    )


def _tanh(call: Call) -> Feature:
    x = call.inputs[0]
    return x.but(pending=_MISH) if isinstance(x, Feature) and x.pending == _SOFTPLUS else _plain(call)


def _clip(call: Call) -> Feature:
    (low,), (high,) = call.setting("min", 1, [-math.inf]), call.setting("max", 2, [math.inf])
    require(low == 0 and (high == 6 or high > 1e38), f"it clips to {low:g} and {high:g}")
    return _activate(call, call.x, "relu6" if high == 6 else "relu")


def _unscaled(call: Call, node: str) -> tuple[str, float]:
    """The node that this one is a multiple of, and the factor."""
    layer = call.net.layer(node)
    return (call.net.nodes[node].inputs[0], layer.factor) if isinstance(layer, layers.Scale) else (node, 1.0)


def _scale(call: Call, x: Feature, factor: float) -> Feature:
    """Multiplies by a constant. Two factors in a row make one layer, or none."""
    node, earlier = _unscaled(call, x.node)
    if node != x.node:
        call.net.shared.add(node)
    factor = 1 if math.isclose(earlier * factor, 1, rel_tol=2e-7) else earlier * factor
    return x.but(node=call.net.scale(call.name, node, factor))


def _arithmetic(call: Call) -> Feature:
    first, second = call.inputs
    if isinstance(second, np.ndarray):
        return _with_constant(call, first, call.floats(1))
    require(call.kind != "Div", "it divides by the image's features")
    if isinstance(first, np.ndarray):
        x = _scale(call, feature(second), -1) if call.kind == "Sub" else second
        return _with_constant(call, x, (-1 if call.kind == "Sub" else 1) * call.floats(0))
    if call.kind == "Mul":
        return _gated(call, first, second) or _gated(call, second, first) or _join(call, [first, second])
    return _join(call, [first, _scale(call, feature(second), -1) if call.kind == "Sub" else second])


def _with_constant(call: Call, x: Feature, values: np.ndarray) -> Feature:
    require(values.ndim <= len(x.axes), "a constant has more axes than the image's features")
    product = call.kind in ("Mul", "Div")
    values = 1 / values if call.kind == "Div" else -values if call.kind == "Sub" else values
    if values.size == 1:
        if x.pending == _ERF and not product and values.item() == 1:
            return x.but(pending=_GELU, gain=2.0)
        if x.pending == _GELU and product:
            return x.but(gain=x.gain * values.item())
        if product:
            return _scale(call, feature(x), values.item())
    else:
        start = call.get("axis", len(x.axes) - values.ndim)  # Opsets before 7 say where to align them.
        axis = start + values.shape.index(max(values.shape))
        along = max(values.shape) == values.size and call.channel_axis(x, axis)
        require(along, f"a constant of shape {values.shape} is not one value for each channel")
    kernel = call.net.tensors.get(f"params/{x.node}/kernel")
    call.budget.spend("computed", math.prod(kernel.shape) if kernel and product else 0)
    gain, shift = (values, None) if product else (None, values)
    return x.but(node=call.net.affine(call.name, feature(x).node, gain, shift))


def _gated(call: Call, x: Feature, gate: Feature) -> Feature | None:
    """The activation, if this product of a feature and a function of itself is one."""
    if x.pending or (x.axes, x.shape) != (gate.axes, gate.shape):
        return None
    if gate.pending == _MISH and gate.node == x.node:
        return _activate(call, x, "mish")
    if gate.pending == _GELU:
        (node, outer), (same, inner) = _unscaled(call, x.node), _unscaled(call, gate.node)
        if node == same:
            gelu = _activate(call, _scale(call, x.but(node=gate.node), math.sqrt(2)), "gelu")
            return _scale(call, gelu, outer * gate.gain / (inner * math.sqrt(2)))
    layer = call.net.layer(gate.node)
    sigmoid = isinstance(layer, layers.Activation) and layer.kind == "sigmoid" and not gate.pending
    return _activate(call, x, "silu") if sigmoid and call.net.nodes[gate.node].inputs == (x.node,) else None


def _join(call: Call, terms: list[Feature]) -> Feature:
    """A sum or product of features. Our layers spread a vector over a map, so an Expand is not needed."""
    finished = (feature(x) for x in terms if x.pending != "Expand")
    widest = max(finished, key=lambda x: (not x.is_vector, len(x.axes), x.shape))
    for x in terms:
        if x.pending == "Expand":
            require(x.shape == widest.shape, "a vector is expanded to another shape than the map's")
        if len(x.axes) < len(widest.axes) and x.is_vector and call.get("axis") == 0:
            x = x.but(axes=x.axes.ljust(len(widest.axes), "1"))  # Opsets before 7 say where to align them.
        pairs = zip(x.axes, widest.axes, strict=False)
        alike = all(a == b or (a == "1" and b in "hws") for a, b in pairs)
        aligned = len(x.axes) == len(widest.axes) and alike
        require(aligned and (x.shape == widest.shape or "s" not in x.axes), "its inputs' axes do not match")
    if len(terms) == 1:
        return widest
    layer = layers.Multiply() if call.kind == "Mul" else layers.Add()
    return widest.but(node=call.net.add(call.name, layer, [x.node for x in terms]))


def _softmax(call: Call) -> Feature:
    """Our models end in logits, so a last softmax is left out."""
    x, axis = call.x, call.get("axis", 1 if call.opset < 13 else -1)
    over = x.axes[axis:] if call.opset < 13 else x.axes[axis]
    require("c" in over and set(over) <= set("c1"), "it is not over the classes")
    return x.but(pending="Softmax")


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Relu", "Elu", "Gelu", "Sigmoid", "Swish", "HardSwish", "Mish"), _plain),
    "Tanh": _tanh,
    "Softplus": lambda call: call.x.but(pending=_SOFTPLUS),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    "LeakyRelu": lambda call: _activate(call, call.x, "leaky_relu", slope=decimal(call.get("alpha", 0.01))),
    "Clip": _clip,
    "Erf": lambda call: call.x.but(pending=_ERF),
    "Neg": lambda call: _scale(call, call.x, -1),
    "Sum": lambda call: _join(call, list(map(feature, call.inputs))),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
}

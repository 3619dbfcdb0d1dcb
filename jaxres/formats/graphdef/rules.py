"""TensorFlow's operators in ONNX's, whose layers take the channels first."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxres import layers
from jaxres.entry import dtype_of
from jaxres.errors import JaxresError
from jaxres.formats.common.composer import require
from jaxres.formats.onnx.call import Call, Feature, Rule, feature
from jaxres.formats.onnx.interpreter import as_onnx
from jaxres.formats.tensorflow import records

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "DilatedConv2D", "DilatedDepthwiseConv2dNative")
_END = 2**63 - 1
_CAPPED = "a minimum with 6"


def _channels_last(call: Call) -> bool:
    layout = call.get("data_format", "NHWC")
    require(layout in ("NHWC", "NCHW"), f"its layout is {layout}")
    return bool(layout == "NHWC")


def _on_planes(call: Call, last: bool, kind: str, *inputs: Any, **attributes: Any) -> Any:
    """Applies an operator that needs the channels on the second axis."""
    rank = len(call.x.shape)
    if not last:
        return as_onnx(call, kind, call.x, *inputs, **attributes)
    x = as_onnx(call, "Transpose", call.x, perm=[0, rank - 1, *range(1, rank - 1)])
    y = as_onnx(call, kind, x, *inputs, **attributes)
    return as_onnx(call, "Transpose", y, perm=[0, *range(2, rank), 1])


def _spatial(call: Call, values: list[Any], neutral: Any = 1) -> list[Any]:
    """Of one setting for each axis, those of the height and the width."""
    batch, *rest = values
    channels, spatial = (rest[2], rest[:2]) if _channels_last(call) else (rest[0], rest[1:])
    require(batch == channels == neutral, "its window spans the batch or the channels")
    return spatial


def _window(call: Call) -> dict[str, Any]:
    strides = _spatial(call, call.get("strides"))
    if call.get("padding") != "EXPLICIT":
        return {"strides": strides, "auto_pad": {"SAME": "SAME_UPPER", "VALID": "VALID"}[call.get("padding")]}
    pairs = _spatial(call, np.reshape(call.get("explicit_paddings"), (4, 2)).tolist(), [0, 0])
    return {"strides": strides, "pads": np.transpose(pairs).ravel().tolist()}


def _conv(call: Call) -> Any:
    kernel, last = call.floats(1), _channels_last(call)
    height, width, inputs, outputs = kernel.shape
    settings = _window(call) | {"dilations": _spatial(call, call.get("dilations", [1] * 4))}
    if call.kind.startswith("Dilated"):
        block, paddings, crops = (call.constant(index) for index in (2, 3, 4))
        plain = settings == {"strides": [1, 1], "auto_pad": "VALID", "dilations": [1, 1]}
        require(plain and last and not crops[:, 0].any(), "it is no plain dilated convolution")
        settings = {"dilations": block.tolist(), "pads": (paddings - crops).T.ravel().tolist()}
    if "Depthwise" in call.kind:
        kernel = kernel.reshape(height, width, 1, inputs * outputs)
    groups = max(call.x.shape[-1 if last else 1] // kernel.shape[2], 1)
    return _on_planes(call, last, "Conv", kernel.transpose(3, 2, 0, 1), group=groups, **settings)


def _pool(call: Call) -> Any:
    kind, kernel = "MaxPool" if call.kind == "MaxPool" else "AveragePool", _spatial(call, call.get("ksize"))
    return _on_planes(call, _channels_last(call), kind, kernel_shape=kernel, **_window(call))


def _fused_norm(call: Call) -> Any:
    """The mode in which it was frozen does not matter, as our layer has both."""
    require(call.constant(3).size, "it was frozen in training mode, without its running statistics")
    epsilon = call.get("epsilon", 1e-4)
    return _on_planes(call, _channels_last(call), "BatchNormalization", *call.inputs[1:], epsilon=epsilon)


def _unfused_norm(call: Call) -> Any:
    scale, offset, mean, variance, epsilon = (call.floats(index) for index in range(1, 6))
    variance, epsilon = (epsilon, variance) if variance.size < epsilon.size else (variance, epsilon)
    x, given = call.x, [1 if scale is None else scale, 0 if offset is None else offset, mean, variance]
    sides = (1,) * len(x.shape) + np.broadcast_shapes(*map(np.shape, given))
    axis = x.axes.index("c")
    along = np.prod(sides) == sides[axis - len(x.shape)] and axis in (1, len(x.shape) - 1)
    require(along, "it does not normalise the channels")
    tensors = (np.full(x.shape[axis], np.ravel(values), np.float32) for values in given)
    return _on_planes(call, axis > 1, "BatchNormalization", *tensors, epsilon=epsilon.item())


def _global_norm(call: Call) -> Any:
    """TensorFlow's first batch norm."""
    _, mean, variance, offset, scale = call.inputs
    scale = scale if call.get("scale_after_normalization") else np.ones_like(scale)
    return _on_planes(
        call, True, "BatchNormalization", scale, offset, mean, variance, epsilon=call.get("variance_epsilon")
    )


def _bias(call: Call) -> Any:
    x, bias = call.inputs[0], call.constant(1)
    return as_onnx(
        call, "Add", x, bias if _channels_last(call) else bias.reshape(-1, *[1] * (len(x.shape) - 2))
    )


def _bound(call: Call) -> Any:
    """A minimum or a maximum. Those with 6 and with 0, in any order, are ReLU6; that with a multiple is leaky."""
    x, other = sorted(call.inputs, key=lambda value: isinstance(value, np.ndarray))
    if isinstance(x, np.ndarray):
        return as_onnx(call, call.kind[:3], x, other)
    if isinstance(other, Feature):
        return _leaky(call, feature(x), feature(other))
    limit, layer = (call.kind, other.item() if other.size == 1 else "an array"), call.net.layer(x.node)
    before = layer.kind if isinstance(layer, layers.Activation) else ""
    require(limit in (("Maximum", 0), ("Minimum", 6), ("Minimum", np.inf)), f"its limit is {limit[1]}")
    if limit == ("Minimum", 6) and before == "relu":
        return as_onnx(call, "Clip", feature(x).but(node=call.net.nodes[x.node].inputs[0]), min=0, max=6)
    if call.kind == "Minimum":
        return feature(x).but(pending=_CAPPED if limit[1] == 6 else "")
    if x.pending == _CAPPED:
        return as_onnx(call, "Clip", x.but(pending=""), min=0, max=6)
    return feature(x) if before in ("relu", "relu6") else as_onnx(call, "Relu", x)


def _leaky(call: Call, first: Feature, second: Feature) -> Any:
    for x, scaled in ((first, second), (second, first)):
        layer = call.net.layer(scaled.node)
        if isinstance(layer, layers.Scale) and call.net.nodes[scaled.node].inputs == (x.node,):
            require(
                call.kind == "Maximum" and layer.factor < 1 and x.axes == scaled.axes, "it is no leaky ReLU"
            )
            return as_onnx(call, "LeakyRelu", x, alpha=layer.factor)
    raise JaxresError("it compares two features")


def _cast(call: Call) -> Any:
    name = records.TYPES[call.get("DstT")][0]
    require("float" in name or isinstance(call.inputs[0], np.ndarray), "it rounds the values")
    return as_onnx(call, "CastLike", call.inputs[0], np.zeros((), dtype_of(name)))


def _dequantize(call: Call) -> Any:
    """Weights that TensorFlow's tools stored as bytes. Their range is moved so that it holds an exact zero."""
    codes, low, high = (call.constant(index) for index in range(3))
    require(call.get("mode") == "MIN_FIRST" and codes.dtype == np.uint8, "its mode is not MIN_FIRST on bytes")
    step = (high.item() - low.item()) / 255
    start = round(low.item() / step) * step if step else low.item()
    return as_onnx(call, "Gather", (start + step * np.arange(256)).astype(np.float32), codes)


def _pad(call: Call) -> Any:
    return as_onnx(call, "Pad", call.inputs[0], call.constant(1).T, *call.inputs[2:])


def _strided_slice(call: Call) -> Any:
    x, (starts, ends, steps) = call.inputs[0], (call.constant(index).tolist() for index in (1, 2, 3))
    require(not call.get("new_axis_mask"), "it adds an axis")
    cuts, dropped, axis = [], [], 0
    for place, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        masks = ("ellipsis", "shrink_axis", "begin", "end")
        skips, single, whole_start, whole_end = (call.get(f"{mask}_mask", 0) >> place & 1 for mask in masks)
        if single:
            cuts.append((start, start + 1 or _END, axis, 1))
            dropped.append(axis)
        elif not skips:
            first, last = (0, _END) if step > 0 else (-1, -_END)
            cuts.append((first if whole_start else start, last if whole_end else end, axis, step))
        axis += len(x.shape) - len(starts) + 1 if skips else 1
    x = as_onnx(call, "Slice", x, *np.array(cuts).T) if cuts else x
    return as_onnx(call, "Squeeze", x, axes=dropped) if dropped else x


def _slice(call: Call) -> Any:
    starts, sizes = call.constant(1).astype(np.int64), call.constant(2)
    return as_onnx(call, "Slice", call.inputs[0], starts, np.where(sizes < 0, _END, starts + sizes))


def _reverse(call: Call) -> Any:
    axis = call.constant(1).item()
    return as_onnx(call, "Slice", call.inputs[0], starts=-1, ends=-_END, axes=axis, steps=-1)


def _split(call: Call) -> Any:
    axis, x = call.inputs if call.kind == "Split" else (call.inputs[2], call.inputs[0])
    return as_onnx(call, "Split", x, call.inputs[1] if call.kind == "SplitV" else None, axis=axis.item())


def _concat(call: Call) -> Any:
    *parts, axis = call.inputs if call.kind == "ConcatV2" else (*call.inputs[1:], call.inputs[0])
    return as_onnx(call, "Concat", *parts, axis=axis.item())


def _pack(call: Call) -> Any:
    axis = call.get("axis", 0)
    return as_onnx(
        call, "Concat", *(as_onnx(call, "Unsqueeze", x, axes=axis) for x in call.inputs), axis=axis
    )


def _resize(call: Call) -> Any:
    corners, centres = call.get("align_corners"), call.get("half_pixel_centers")
    placing = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    settings = {"mode": "linear", "coordinate_transformation_mode": placing, "axes": [1, 2]}
    return as_onnx(call, "Resize", call.x, None, None, call.constant(1), **settings)


def _matmul(call: Call) -> Any:
    return as_onnx(call, "Gemm", *call.inputs, transA=call.get("transpose_a"), transB=call.get("transpose_b"))


def _reduce(call: Call) -> Any:
    return as_onnx(call, f"Reduce{call.kind}", *call.inputs, keepdims=call.get("keep_dims", False))


def _of_sizes(function: Callable[..., Any], call: Call) -> Any:
    """Arithmetic on a few constants, which ONNX's rules lack."""
    values = [call.constant(index) for index in range(len(call.inputs))]
    require(all(value.ndim <= 1 and value.size <= 8 for value in values), "it computes more than sizes")
    return np.asarray(function(*values))


def _renamed(kind: str, call: Call) -> Any:
    return as_onnx(call, kind, *call.inputs)


_SAME = "Add Sub Mul Div Neg Sqrt Relu Elu Sigmoid Tanh Erf Softmax LogSoftmax Identity Reshape Shape Size"
_RENAMED = {kind: kind for kind in _SAME.split()} | {
    "AddV2": "Add",
    "AddN": "Sum",
    "RealDiv": "Div",
    "ExpandDims": "Unsqueeze",
}
RULES: dict[str, Rule] = {
    **{theirs: functools.partial(_renamed, kind) for theirs, kind in _RENAMED.items()},
    **dict.fromkeys(CONVOLUTIONS, _conv),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _fused_norm),
    "UnfusedBatchNorm": _unfused_norm,
    "BatchNormWithGlobalNormalization": _global_norm,
    "MatMul": _matmul,
    **dict.fromkeys(("BiasAdd", "BiasAddV1"), _bias),
    **dict.fromkeys(("Mean", "Max"), _reduce),
    **dict.fromkeys(("Minimum", "Maximum"), _bound),
    "Relu6": lambda call: as_onnx(call, "Clip", *call.inputs, min=0, max=6),
    "LeakyRelu": lambda call: as_onnx(call, "LeakyRelu", *call.inputs, alpha=call.get("alpha", 0.2)),
    "Rsqrt": lambda call: as_onnx(call, "Reciprocal", as_onnx(call, "Sqrt", *call.inputs)),
    "Cast": _cast,
    "Dequantize": _dequantize,
    "Squeeze": lambda call: as_onnx(call, "Squeeze", *call.inputs, axes=call.get("squeeze_dims")),
    "Transpose": lambda call: as_onnx(call, "Transpose", call.inputs[0], perm=call.setting("perm", 1)),
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "ReverseV2": _reverse,
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    "Pack": _pack,
    "ResizeBilinear": _resize,
    "Fill": lambda call: as_onnx(call, "Expand", call.constant(1), call.constant(0)),
    "ZerosLike": lambda call: as_onnx(call, "ConstantOfShape", shape=call.inputs[0].shape),
    "Prod": functools.partial(_of_sizes, lambda x, axes: x.prod(tuple(axes.ravel()))),
    "FloorMod": functools.partial(_of_sizes, np.mod),
    "FloorDiv": functools.partial(_of_sizes, np.floor_divide),
}

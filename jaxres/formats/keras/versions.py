"""One spelling for what the versions of Keras write differently: that of Keras 3."""

from typing import Any

from jaxres.formats.common.composer import require

_KINDS = {
    "Convolution2D": "Conv2D",
    "AtrousConvolution2D": "Conv2D",
    "SeparableConvolution2D": "SeparableConv2D",
    "BatchNormalizationV1": "BatchNormalization",
    "SyncBatchNormalization": "BatchNormalization",
    "SlicingOpLambda": "GetItem",
    "Divide": "TrueDivide",
    "Custom>CustomScaleLayer": "CustomScaleLayer",
}
_SETTINGS = {
    "alpha": "negative_slope",
    # Keras 1.
    "subsample": "strides",
    "border_mode": "padding",
    "atrous_rate": "dilation_rate",
    "bias": "use_bias",
    "p": "rate",
    "concat_axis": "axis",
}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "concat": "Concatenate"}
# The functions of TFOpLambda (TensorFlow 2.4 on), and the operations of TensorFlowOpLayer (before).
_OPERATIONS = {
    "Add": ("__operators__.add", "math.add", "nn.bias_add", "Add", "AddV2", "BiasAdd"),
    "Subtract": ("math.subtract", "Sub"),
    "Multiply": ("math.multiply", "Mul"),
    "TrueDivide": ("math.truediv", "math.divide", "RealDiv"),
    "Relu": ("nn.relu", "Relu"),
    "Concatenate": ("concat",),
    "Mean": ("math.reduce_mean",),
}
_REVERSAL = {"ellipsis_mask": 1, "begin_mask": 2, "end_mask": 2, "new_axis_mask": 0, "shrink_axis_mask": 0}


def modern(kind: str, config: dict[str, Any], arguments: list[Any]) -> tuple[str, dict[str, Any], list[Any]]:
    """A call's class, settings and arguments. An unknown operation's class says what it is."""
    config = {_SETTINGS.get(name, name): value for name, value in config.items()}
    if "dim_ordering" in config:
        problem = "the axes are in Theano's order, and Keras 1 does not say if the kernels are flipped"
        require(config["dim_ordering"] == "tf", problem)
    if kind == "Merge":
        mode = config["mode"] if config.get("mode_type", "raw") == "raw" else "function"
        kind = _MERGES.get(mode, f"Merge by {mode}")
    elif kind == "TFOpLambda":
        kind = _operation(config["function"])
    elif kind == "TensorFlowOpLayer":
        node, arguments = config["node_def"], list(arguments)
        for place, value in sorted(config.get("constants", {}).items()):
            arguments.insert(int(place), value)
        if node["op"] == "StridedSlice" and arguments[3] == [1, -1] and _masks(node) == _REVERSAL:
            return "GetItem", {}, [arguments[0], [..., {"start": None, "stop": None, "step": -1}]]
        kind = _operation(node["op"])
    return _KINDS.get(kind, kind), config, arguments


def _operation(name: str) -> str:
    return next((kind for kind, names in _OPERATIONS.items() if name in names), f"tf.{name}")


def _masks(node: dict[str, Any]) -> dict[str, int]:
    return {name: int(node["attr"].get(name, {}).get("i", 0)) for name in _REVERSAL}

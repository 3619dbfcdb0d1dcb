"""An ONNX network's input: its layout and size, and the scaling that it most likely expects."""

import numpy as np

from jaxres import layers
from jaxres.errors import JaxresError, brief, some
from jaxres.formats import metadata
from jaxres.formats.common.composer import MALFORMED, Composer, require
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects import transformers
from jaxres.formats.dialects.dialect import Conventions
from jaxres.formats.onnx.call import Feature
from jaxres.formats.onnx.reader import Input, Operator, Program
from jaxres.graph.graph import IMAGE, Node
from jaxres.preprocessing import Preprocessing


def only(program: Program, operators: list[Operator]) -> Input:
    """The one input that these operators read."""
    read = {name for operator in operators for name in operator.inputs}
    used = [value for value in program.inputs if value.name in read]
    require(used, "it has no input")
    names, given = some([value.name for value in used]), used[0]
    require(len(used) == 1, f"it has several inputs, or lacks weights: {names}")
    require(len(given.shape) == 4, f"its input {given.name} of shape {given.shape[:8]} is no batch of images")
    return given


def image(
    given: Input, program: Program, operators: list[Operator], size: tuple[int, int] | None
) -> tuple[Feature, bool]:
    """The input as a feature, and whether its size is a guess. `size` serves where the file leaves it free."""
    # The channels are followed through transposes, to the first convolution.
    places, last, bands, strided = {given.name: [0, 1, 2, 3]}, None, 3, True
    for operator in operators:
        order = next((places[name] for name in operator.inputs if name in places), None)
        if order is None or operator.kind in ("Shape", "Reshape"):
            continue
        if operator.kind == "Conv":
            last, strided = order[1] == 3, operator.attributes.get("strides", [1, 1]) != [1, 1]
            weight = program.constants.get("".join(operator.inputs[1:2]))
            if weight and len(weight.shape) == 4 and operator.attributes.get("group", 1) == 1:
                bands = weight.shape[1]
            break
        perm = operator.attributes.get("perm")
        if perm in ([0, 3, 1, 2], [0, 2, 3, 1]):
            order = [order[int(axis)] for axis in perm]
        places |= dict.fromkeys(operator.outputs, order)
    if last is None:
        last = (given.shape[3] or 5) <= 4 < (given.shape[1] or 5)

    axes = "nhwc" if last else "nchw"
    sides = dict(zip(axes, given.shape, strict=True))
    # Only a network for small images starts without a stride.
    height, width = size or ((224, 224) if strided else (32, 32))
    free = {"n": 1, "c": bands, "h": height, "w": width}
    guessed = not size and None in (sides["h"], sides["w"])
    return Feature(IMAGE, axes, tuple(sides[axis] or free[axis] for axis in axes)), guessed


def stated(file: TensorFile) -> Conventions | None:
    """What jaxres wrote into the metadata, or what the config beside a transformers export says."""
    ours = metadata.conventions(file.graph.metadata)
    if ours or file.config.get("model_type") != "resnet":
        return ours
    try:
        return transformers.RESNET.conventions(file, {})
    except MALFORMED as error:
        raise JaxresError(f"the config beside it is malformed ({brief(error)})") from error


def assumed(given: Input, net: Composer) -> Conventions:
    """torchvision's custom, unless the network takes bytes or normalises its input itself."""
    bands = net.shapes[IMAGE][-1]
    usual = Preprocessing(net.size, crop=0.875 if min(net.size) > 64 else 1.0).for_bands(bands)
    if unit := 1.0 if given.bytewise else _own_unit(net):
        usual = usual.replace(mean=(0.0,) * bands, std=(unit,) * bands)
    return Conventions(preprocessing=usual, assumed={"mean": ""})


def _own_unit(net: Composer) -> float | None:
    """If the graph starts by normalising pixels of 0-255 or of 0-1 itself, what to divide them by."""
    gain, shift, node = 1.0, 0.0, IMAGE
    for step in net.nodes.values():
        if step.inputs != (node,):
            continue
        if isinstance(step.layer, layers.Scale):
            gain, shift = gain * step.layer.factor, shift * step.layer.factor
        elif _scales_channels(net, step):
            found = (net.tensors.get(f"params/{step.name}/{leaf}") for leaf in ("kernel", "bias"))
            with np.errstate(all="ignore"):
                factor, offset = (float(np.mean(entry.read())) if entry else 0.0 for entry in found)
            gain, shift = gain * factor, shift * factor + offset
        elif not isinstance(step.layer, layers.Gather):
            break
        node = step.name
    centre = -shift / gain if gain else 0
    if centre > 2 or 0 < gain < 0.05:
        return 1.0
    return 255.0 if 0.2 < centre < 0.8 or gain > 100 else None


def _scales_channels(net: Composer, node: Node) -> bool:
    pointwise = isinstance(node.layer, layers.Conv) and node.layer.kernel == 1
    return pointwise and net.tensors[f"params/{node.name}/kernel"].shape == (1, 1, 1, net.shapes[IMAGE][-1])

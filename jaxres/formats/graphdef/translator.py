"""Translating a frozen graph: finding its input and its output, and the operators between them."""

import dataclasses
import re
from collections.abc import Mapping

from jaxres.entry import Entry
from jaxres.errors import JaxresError, brief
from jaxres.formats.common.composer import MALFORMED, require
from jaxres.formats.common.network import Network
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.graphdef import patterns, reader, rules, wiring
from jaxres.formats.onnx import translator as onnx
from jaxres.formats.onnx.image_input import FirstLayer
from jaxres.formats.onnx.interpreter import needed
from jaxres.formats.onnx.reader import Input, Operator, Program
from jaxres.settings import Hints

_OPSET = 21
_UINT8 = 4
_RESIZES = ("ResizeBilinear", "ResizeBicubic", "ResizeArea", "ResizeNearestNeighbor")
# A layer's own name is that of its scope.
_IN_A_LAYER = re.compile(
    r"/((batchnorm\w*|clip_by_value)/\w+|convolution|depthwise|Conv2D|MatMul|FusedBatchNorm\w*)$"
)


def translate(file: TensorFile, hints: Hints) -> Network:
    """The network that computes the graph's main output, without a last softmax or sigmoid."""
    try:
        program = _program(file.graph)
        first = _first_layer(program)
    except MALFORMED as error:
        raise JaxresError(f"its graph is malformed ({type(error).__name__}: {brief(error)})") from error
    return onnx.build(file, program, rules.RULES, hints, first)


def _program(graph: reader.GraphDef) -> Program:
    operators = wiring.operators(graph)
    output = wiring.main_output(operators)
    operators = needed(patterns.joined(operators), output)
    variables = reader.variables(operators)
    require(not variables, f"it is {reader.not_frozen(variables)}")
    inputs = _inputs(operators, graph.constants)
    operators = needed([operator for operator in operators if operator.name not in inputs], output)
    operators = [dataclasses.replace(op, name=_IN_A_LAYER.sub("", op.name)) for op in operators]
    return Program(_OPSET, list(inputs.values()), operators, [output], graph.constants, "tensorflow")


def _inputs(operators: list[Operator], constants: Mapping[str, Entry]) -> dict[str, Input]:
    """The placeholders, and what decodes, resizes or reshapes them to a batch of images, as preprocessing does."""
    found: dict[str, Input] = {}
    for operator in operators:
        name, kind, given = operator.name, operator.kind, found.get("".join(operator.inputs[:1]))
        stored = constants.get("".join(operator.inputs[1:2]))
        listed = stored and stored.dtype.kind == "i" and stored.shape in ((), (2,), (4,))
        numbers = stored.read().ravel().tolist() if given and stored and listed else []
        sides = [number if number > 0 else None for number in numbers]
        if kind == "Placeholder":
            shape = tuple(operator.attributes.get("shape") or [None] * 4)  # Old files leave it out.
            found[name] = Input(name, shape, operator.attributes.get("dtype") == _UINT8)
        elif kind in ("DecodeJpeg", "DecodePng"):
            found[name] = Input(name, (None, None, operator.attributes.get("channels") or None), True)
        elif given and (kind == "Cast" or (kind == "ExpandDims" and numbers == [0])):
            shape = given.shape if kind == "Cast" else (1, *given.shape)
            found[name] = dataclasses.replace(given, name=name, shape=shape)
        elif given and kind in _RESIZES and len(sides) == 2:
            found[name] = dataclasses.replace(given, name=name, shape=(None, *sides, given.shape[-1]))
        elif given and kind == "Reshape" and len(sides) == 4 and all(sides[1:]) and not _is_sized(given):
            found[name] = dataclasses.replace(given, name=name, shape=tuple(sides))
    return found


def _is_sized(given: Input) -> bool:
    return len(given.shape) == 4 and all(given.shape[1:])


def _first_layer(program: Program) -> FirstLayer:
    conv = next((op for op in program.operators if op.kind in rules.CONVOLUTIONS), None)
    if conv is None:
        return FirstLayer()
    turns = sum(op.kind == "Transpose" for op in needed(program.operators, conv.inputs[0]))
    kernel = program.constants.get(conv.inputs[1])
    return FirstLayer(
        last=(conv.attributes.get("data_format") != "NCHW") != turns % 2,
        bands=kernel.shape[2] if kernel else 3,
        strided=max(conv.attributes["strides"]) > 1,
    )

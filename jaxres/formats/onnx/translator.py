"""Translating an ONNX graph, operator by operator."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from jaxres.errors import JaxresError, some
from jaxres.formats.common.composer import Composer, require, translating
from jaxres.formats.common.network import Network
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.onnx import arithmetic, constants, image_input, layers, moves
from jaxres.formats.onnx.call import Budget, Call, Feature
from jaxres.formats.onnx.reader import Operator, Program
from jaxres.formats.safetensors import translator as safetensors
from jaxres.settings import Hints

_RULES = layers.RULES | arithmetic.RULES | moves.RULES
_KNOWN = _RULES.keys() | constants.RULES.keys()
# These read only the shape or the type of some inputs: of all but this many.
_VALUES_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


def translate(file: TensorFile, hints: Hints) -> Network:
    """The network that computes the file's main output, without a last softmax."""
    program: Program = file.graph
    if program.as_exported:  # The operators have lost what only training and other input sizes need.
        return safetensors.translate(dataclasses.replace(file, graph=program.metadata), hints)

    output = _main_output(program)
    operators = _needed(program, output)
    unknown = {op.kind: op.name for op in reversed(operators) if op.kind not in _KNOWN}
    listed = some([f"{kind} (in {name})" for kind, name in reversed(unknown.items())])
    require(not unknown, f"it has the unknown operator {listed}")

    stated, given = image_input.stated(file), image_input.only(program, operators)
    require(
        not stated or len(stated.heads) < 2, "it has several heads, and was changed since jaxres wrote it"
    )
    size = hints.size or (stated.preprocessing.size if stated else None)
    image, guessed = image_input.image(given, program, operators, size)
    height, width, bands = (image.shape[image.axes.index(axis)] for axis in "hwc")
    net = Composer((height, width), bands)
    result = _run(net, program, operators, {given.name: image}).get(output)
    if not isinstance(result, Feature):
        raise JaxresError(f"its output {output} does not depend on the image")
    require(result.pending in ("", "Softmax"), f"it ends in {result.pending}, which is no layer")
    in_order = result.axes.replace("1", "") in ("nc", "nchw", "nhwc")
    require(in_order, f"its output of shape {result.shape} is neither a vector nor a map")
    graph, tensors = net.result(result.node, hints.size)

    conventions = stated or image_input.assumed(given, net)
    assumed = {"size": f"its images are {height}x{width}"} if guessed else {}
    conventions = dataclasses.replace(
        conventions,
        preprocessing=conventions.preprocessing.replace(size=net.size),
        assumed={**assumed, **conventions.assumed},
        # Here the operators that scale a regression's outputs have become layers.
        heads=tuple(dataclasses.replace(head, mean=(), std=()) for head in conventions.heads),
    )
    used = {name for operator in operators for name in operator.inputs}
    return Network("onnx", graph, tensors, conventions, [name for name in file.entries if name not in used])


def _main_output(program: Program) -> str:
    """`logits`, or else the first output that is no choice of a class."""
    choices = {name for op in program.operators if op.kind in ("ArgMax", "TopK") for name in op.outputs}
    require(program.outputs, "it has no output")
    return min(program.outputs, key=lambda name: (name != "logits", name in choices))


def _needed(program: Program, output: str) -> list[Operator]:
    wanted, found = {output}, []
    for operator in reversed(program.operators):
        if wanted.intersection(operator.outputs):
            wanted.update(filter(None, operator.inputs))
            found.append(operator)
    return found[::-1]


def _run(
    net: Composer, program: Program, operators: list[Operator], values: dict[str, Any]
) -> dict[str, Any]:
    """Adds the operators' layers to the network. Returns the values that no operator reads."""
    budget = Budget(sum(math.prod(entry.shape) for entry in program.constants.values()))
    unread = collections.Counter(name for op in operators for name in op.inputs)
    readers = collections.Counter(name for op in operators for name in op.inputs[: _VALUES_READ.get(op.kind)])
    counted: set[str] = set()

    def value(name: str) -> Any:
        if name and name not in values:
            require(name in program.constants, f"nothing before it gives its input {name}")
            values[name] = program.constants[name].read()
            require(values[name].dtype.kind not in "OSUc", f"{name} does not hold real numbers")
        return values.get(name)

    def keep(name: str, result: Any) -> None:
        values[name] = result
        for part in result if isinstance(result, tuple) else [result]:
            if not isinstance(part, Feature):
                continue
            if readers[name] > 1:
                net.shared.add(part.node)
            if part.node not in counted:
                counted.add(part.node)
                kernel = net.tensors.get(f"params/{part.node}/kernel")
                budget.spend("weights", math.prod(kernel.shape if kernel else net.shapes[part.node][-1:]))

    for operator in operators:
        with translating(operator.name, operator.kind):
            fresh = not any(name in values or name in program.constants for name in operator.outputs)
            require(fresh, "its output has the name of another tensor")
            stored = [name in program.constants for name in operator.inputs]
            inputs = list(map(value, operator.inputs))
            made = _apply(Call(net, budget, program.opset, operator, inputs, stored))
            results = made if isinstance(made, list) else [made]
            for name, result in zip(operator.outputs, results, strict=False):
                if name:
                    keep(name, result)
        for name in filter(None, operator.inputs):
            unread[name] -= 1
            if not unread[name] and isinstance(done := values.pop(name), np.ndarray):
                budget.spend("held", 0 if name in program.constants else -done.size)
    return values


def _apply(call: Call) -> Any:
    read = call.inputs[: _VALUES_READ.get(call.kind)]
    if all(value is None or isinstance(value, np.ndarray) for value in read):
        return constants.fold(call)
    if call.kind == "CastLike":
        return _RULES["Cast"](call)
    require(call.kind in _RULES, "it is applied to the image's features, and jaxres has no such layer")
    return _RULES[call.kind](call)

"""Following the calls in a Keras config: sequential, functional and nested, as Keras 1, 2 and 3 write them."""

import dataclasses
import graphlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxres.formats.common.composer import require
from jaxres.formats.keras.names import Config, layers_of, name_of

Apply = Callable[[str, Config, list[Any], dict[str, Any]], Any]
"""Gets a layer's path, its config, and the arguments and keywords of one call. Returns the call's result."""

_MODELS = ("Sequential", "Functional", "Model")
_PACKAGES = ("keras", "tf_keras", "tensorflow")
_DEEPEST = 32


@dataclasses.dataclass(frozen=True)
class _Result:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


def is_custom(layer: Config) -> bool:
    """Whether a class is the user's own, whatever it is called. Only the newer configs say."""
    return str(layer.get("module", "keras")).partition(".")[0] not in _PACKAGES


def is_model(layer: Config) -> bool:
    """Whether a config describes all that its model computes."""
    return layer["class_name"] in _MODELS and not is_custom(layer)


def flattened(model: Config, depth: int = 0) -> Iterator[Config]:
    """A model's layers and those of the models in it, in order."""
    require(depth < _DEEPEST, f"its models are nested over {_DEEPEST} deep")
    for layer in layers_of(model):
        yield from flattened(layer, depth + 1) if is_model(layer) else [layer]


def run(model: Config, inputs: list[Any], apply: Apply, prefix: str = "") -> list[Any]:
    """Applies each layer to the results of those that it reads, and returns the model's outputs."""
    if model["class_name"] == "Sequential":
        for layer in layers_of(model):
            if layer["class_name"] != "InputLayer":
                inputs = _call(layer, inputs, {}, apply, prefix)
        return inputs

    by_name = {name_of(layer): layer for layer in layers_of(model)}
    starts, ends = (_results(_legacy(plain(model["config"][f"{side}put_layers"]))) for side in ("in", "out"))
    require(len(starts) == len(inputs), f"{name_of(model)} has {len(starts)} inputs, not {len(inputs)}")
    calls = {
        (name, number): _arguments(node)
        for name, layer in by_name.items()
        for number, node in enumerate(layer["inbound_nodes"])
    }

    def key(result: _Result) -> tuple[str, int]:
        # The versions disagree on the number of a nested model's first call, so it may only have one.
        layer = by_name[result.layer]
        several = len(layer["inbound_nodes"]) > 1
        require(not (several and is_model(layer)), f"it calls the model {result.layer} more than once")
        return result.layer, result.call * several

    def value(item: Any) -> Any:
        return done[key(item)][item.output] if isinstance(item, _Result) else item

    done = {key(start): [given] for start, given in zip(starts, inputs, strict=True)}
    reads = {call: [key(result) for result in _results(given)] for call, given in calls.items()}
    for call in graphlib.TopologicalSorter(reads).static_order():
        if call not in done:
            arguments, keywords = calls[call]
            keywords = {name: value(item) for name, item in keywords.items()}
            done[call] = _call(by_name[call[0]], list(map(value, arguments)), keywords, apply, prefix)
    return list(map(value, ends))


def plain(value: Any, depth: int = 0) -> Any:
    """A value without the wrappers that Keras puts around what JSON lacks. A slice becomes a dict."""
    require(depth < _DEEPEST, f"a setting is nested over {_DEEPEST} deep")
    if isinstance(value, list):
        return [plain(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return _Result(*history)
        case {"class_name": "__ellipsis__"}:
            return ...
        case (
            {"class_name": "__tensor__" | "__numpy__" | "__tuple__", "config": {"value": inner}}
            | {"class_name": "__tuple__" | "TensorShape", "items": inner}
            | {"class_name": "__slice__", "config": inner}
        ):
            return plain(inner, depth + 1)
    return {name: plain(item, depth + 1) for name, item in value.items()}


def _call(layer: Config, arguments: list[Any], keywords: dict[str, Any], apply: Apply, prefix: str) -> Any:
    path = prefix + name_of(layer)
    if is_model(layer):
        return run(layer, arguments, apply, f"{path}/")
    return [apply(path, layer, arguments, keywords)]


def _arguments(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with a list of tensors spread out, and its keywords."""
    node = plain(node)
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return [item for given in node["args"] for item in _results(given) or [given]], dict(node["kwargs"])
    # Up to Keras 2, each tensor is [layer, call, output] and perhaps the keywords.
    items = [node[name] for name in sorted(node)] if isinstance(node, dict) else node
    items = [items] if isinstance(items[0], str) else items
    require(all(isinstance(item[0], str) for item in items), "a layer gets nested lists of tensors")
    arguments = [item[2] if item[0] == "_CONSTANT_VALUE" else _Result(*item[:3]) for item in items]
    return arguments, _legacy(dict(*items[0][3:]))


def _legacy(value: Any) -> Any:
    """A value in which each [layer, call, output] is a result."""
    match value:
        case [str(layer), int(call), int(output)]:
            return _Result(layer, call, output)
        case list():
            return list(map(_legacy, value))
        case dict():
            return {name: _legacy(item) for name, item in value.items()}
    return value


def _results(value: Any) -> list[_Result]:
    """The results in a value, in the order in which Keras flattens it."""
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value)]
    if isinstance(value, list | tuple):
        return [result for item in value for result in _results(item)]
    return [value] if isinstance(value, _Result) else []

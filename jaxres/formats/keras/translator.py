"""Translating a Keras model, layer by layer."""

import dataclasses
from typing import Any

from jaxres.errors import JaxresError, brief
from jaxres.formats.common import habits, sigmoid
from jaxres.formats.common.composer import MALFORMED, Composer, require, translating
from jaxres.formats.common.network import Network
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects import dialects
from jaxres.formats.keras import image_input, rules, versions, wiring
from jaxres.formats.keras.call import Call, Pixels, Tensor, Weights
from jaxres.formats.keras.names import Config, name_of
from jaxres.graph.graph import IMAGE
from jaxres.settings import Hints

_OPERANDS = ("x1", "x2", "y", "bias")


def translate(file: TensorFile, hints: Hints) -> Network:
    """The network of a file that holds a whole model. Its last softmax or sigmoid is left out."""
    saved = file.graph
    require(saved.backend != "theano", "it was trained with Theano, which flips kernels and pads otherwise")
    require(isinstance(saved.config, dict), "its config is damaged, too long or nested too deeply")
    try:
        return _translate(file, saved.config, hints)
    except MALFORMED as error:
        raise JaxresError(f"its config is malformed ({type(error).__name__}: {brief(error)})") from error
    except JaxresError as error:
        if known := [name for name, dialect in dialects().items() if dialect.prefixes(file.entries)]:
            raise JaxresError(
                f"{error}; to go by its tensors' names alone, give --dialect {known[0]}"
            ) from error
        raise


def _translate(file: TensorFile, model: Config, hints: Hints) -> Network:
    require(wiring.is_model(model), f"it is of the class {model['class_name']}, whose code is not in it")
    described = list(wiring.flattened(model))
    usual = habits.of_tensorflow(map(name_of, described))
    first = image_input.has_channels_first(described)
    stated, bands = image_input.shape(model, described, first)
    size = stated or hints.size or usual.size

    state = _Translation(Composer(size, bands), Weights(file.entries), first)
    outputs = wiring.run(model, [image_input.untouched(bands)], state.apply)
    require(len(outputs) == 1, f"it has {len(outputs)} outputs; save a model that has only the one you need")
    if state.pixels is None or not isinstance(outputs[0], Tensor):
        raise JaxresError("it has no layers")
    output, assumed = sigmoid.left_out(state.net, outputs[0].node)
    graph, tensors = state.net.result(output, hints.size)

    conventions = image_input.conventions(state.pixels, usual, size)
    if not stated and not state.pixels.geometry:
        assumed["size"] = f"its images are {size[0]}x{size[1]}"
    conventions = dataclasses.replace(conventions, assumed={**assumed, **conventions.assumed})
    others = [name for name in file.entries if name.rpartition("/")[0] not in state.weights.taken]
    return Network("keras", graph, tensors, conventions, others)


@dataclasses.dataclass
class _Translation:
    """The network so far.

    Attributes:
        pixels: the image as the network proper gets it, once a layer has read it.
    """

    net: Composer
    weights: Weights
    first: bool
    pixels: Pixels | None = None

    def apply(self, path: str, layer: Config, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Translates one call."""
        kind = layer["class_name"]
        if kind == "Lambda":
            raise JaxresError(
                f"its layer {path} is a Lambda, which is code, and jaxres runs none from a file"
            )
        require(not wiring.is_custom(layer), f"its layer {path} is of the custom class {kind}")
        with translating(path, kind):
            operands = arguments + [keywords[name] for name in _OPERANDS if name in keywords]
            config = wiring.plain(layer["config"]) | keywords
            kind, config, operands = versions.modern(kind, config, operands)
            call = Call(self.net, self.weights, path, kind, config, operands, self.first)
            if rules.passes(call):
                return call.x
            if pixels := image_input.prepare(call):
                return pixels
            if kind in rules.LAYERS:
                return self._add(call)
        raise JaxresError(f"it has the layer {path} of unknown type {kind}")

    def _add(self, call: Call) -> Tensor:
        arguments = [self._enter(x) if isinstance(x, Pixels) else x for x in call.arguments]
        call = dataclasses.replace(call, net=self.net, arguments=arguments)
        result = rules.LAYERS[call.kind](call)
        if not any(x.softmax for x in call.tensors):
            return result
        reshaped = call.kind in ("Flatten", "Reshape") and result.node == call.x.node
        require(reshaped, "the input comes from a softmax, which jaxres has only at a network's end")
        return dataclasses.replace(result, softmax=True)

    def _enter(self, pixels: Pixels) -> Tensor:
        if self.pixels is None:
            whole = pixels.rank == 4 and len(pixels.bands) == self.net.shapes[IMAGE][-1]
            require(whole, "channels are dropped")
            self.pixels = pixels
            self.net = Composer(pixels.geometry.get("size", self.net.size), len(pixels.bands))
        require(pixels == self.pixels, "the image is prepared otherwise than for the layers before")
        return Tensor(IMAGE)

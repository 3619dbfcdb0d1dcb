"""Parsing a Caffe network, from bytes or from text."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from jaxres import files
from jaxres.errors import JaxresError, brief
from jaxres.formats.caffe import schema
from jaxres.formats.common.reading import Probe, what_it_is

_LONGEST_TEXT = 4 << 20
_MOST_LAYERS = 20_000
_MOST_BLOBS = 100_000
_DEEPEST = 16
_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[\w.+-]+|[{}<>:]""")


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer, of the old or the new kind.

    Attributes:
        type: as the file spells it.
        strangers: its fields that are neither parsed nor known to be harmless.
    """

    name: str
    type: str
    message: Any
    strangers: tuple[str, ...]

    @property
    def kind(self) -> str:
        """The type in a spelling that old and new layers share."""
        return self.type.lower().replace("_", "")

    def settings(self, name: str) -> Any:
        """A group of settings, such as `pooling_param`, with its defaults."""
        return getattr(self.message, name) if hasattr(self.message, name) else schema.classes()[name]()


@dataclasses.dataclass(frozen=True)
class Net:
    """A caffemodel or a prototxt."""

    path: files.Path
    message: Any
    layers: list[Layer]
    is_text: bool


def parse_binary(path: files.Path, message: str) -> Any:
    """The one message that a file holds."""
    from google.protobuf.message import DecodeError

    try:
        return schema.classes()[message].FromString(files.read_bytes(path))
    except DecodeError as error:
        raise JaxresError(f"{path} is an incomplete or damaged Caffe file. Download it again.") from error


def read_caffemodel(path: files.Path) -> Net:
    """Parses a network with its weights."""
    net = parse_binary(path, "Net")
    _refuse_many(path, len(net.layers) + len(net.layer), _MOST_LAYERS, "layers")
    messages = [*net.layers, *net.layer]
    _refuse_many(path, sum(len(message.blobs) for message in messages), _MOST_BLOBS, "blobs")
    layers = [_layer(message, tuple(_numbered_strangers(message))) for message in messages]
    return _net(path, net, layers, is_text=False)


def read_prototxt(path: files.Path) -> Net:
    """Parses a network's definition."""
    from google.protobuf import text_format

    probe = Probe.of(path)
    if path.is_dir() or probe.size > _LONGEST_TEXT:
        raise JaxresError(f"{path} is no prototxt: that is a text file of at most 4 MB. Check the path.")
    if probe.start.lstrip().startswith((b"<", b"version https://git-lfs")):
        raise JaxresError(f"{path} {what_it_is(probe)}")
    net = schema.classes()["Net"]()
    text = path.read_bytes().decode("utf-8-sig", "replace")  # Comments come in any encoding.
    try:
        strangers = _named_strangers(text, net.DESCRIPTOR)
        _refuse_many(path, len(strangers), _MOST_LAYERS, "layers")
        text_format.Merge(text, net, allow_unknown_field=True)
        messages = [*net.layers, *net.layer]
        if not messages or len(messages) != len(strangers):
            raise ValueError("it has no list of layers")
    except (text_format.Error, ValueError) as error:
        raise JaxresError(
            f"{path} is incomplete, or no definition of a Caffe network ({brief(error)}). "
            "Give the deploy or the training prototxt."
        ) from error
    layers = [_layer(message, tuple(names)) for message, names in zip(messages, strangers, strict=True)]
    return _net(path, net, layers, is_text=True)


def _refuse_many(path: files.Path, count: int, most: int, things: str) -> None:
    if count > most:
        raise JaxresError(
            f"{path} has {count:,} {things}, and the limit is {most:,}. Check that it is whole."
        )


def _net(path: files.Path, message: Any, layers: list[Layer], is_text: bool) -> Net:
    if any(layer.type == "NONE" and {"layer", "field 1"} & set(layer.strangers) for layer in layers):
        tool = f"upgrade_net_proto_{'text' if is_text else 'binary'}"
        raise JaxresError(f"{path} has Caffe's first layer format, of 2013. Convert it with Caffe's {tool}.")
    return Net(path, message, layers, is_text)


def _layer(message: Any, strangers: tuple[str, ...]) -> Layer:
    kind = schema.V1_TYPES[message.type] if isinstance(message.type, int) else str(message.type)
    return Layer(str(message.name), kind, message, strangers)


def _numbered_strangers(layer: Any) -> Iterator[str]:
    from google.protobuf.unknown_fields import UnknownFieldSet

    groups = [
        (f" of {field.name}", value) for field, value in layer.ListFields() if field.name.endswith("_param")
    ]
    for where, message in [("", layer), *groups]:
        unknown: Any = UnknownFieldSet(message)
        numbers = {field.field_number for field in unknown}
        for number in sorted(numbers - set(schema.HARMLESS.get(message.DESCRIPTOR.name, {}).values())):
            yield f"field {number}{where}"


def _named_strangers(text: str, net: Any) -> list[list[str]]:
    """For each layer, the fields that protobuf's parser skips: it can refuse them all or tell of none."""
    found = collections.defaultdict[str, list[list[str]]](list)
    inside, name, previous = [net], "", ""
    strangers: list[str] = []
    for token in (match[0] for match in _TOKEN.finditer(text) if match[0][0] != "#"):
        message = inside[-1]
        if token in ":{<" and previous != ":":
            name = previous
            known = message is None or message is net or name in message.fields_by_name
            if not known and name not in schema.HARMLESS.get(message.name, {}):
                strangers.append(name if len(inside) == 2 else f"{name} of {message.name}")
        if token in "{<":
            if message is net and name in ("layer", "layers"):
                found[name].append(strangers := [])
            field = message and message.fields_by_name.get(name)
            inside.append(field.message_type if field else None)
        elif token in "}>":
            inside.pop()
        if not 0 < len(inside) <= _DEEPEST:
            raise ValueError(f"its braces do not match, or are over {_DEEPEST} deep")
        previous = token
    return found["layers"] + found["layer"]

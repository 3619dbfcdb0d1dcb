"""Protobuf message classes from a table, so that reading a format needs neither its framework nor protoc."""

import re
from collections.abc import Mapping
from typing import Any

_TWO_VARINTS = re.compile(rb"([\x80-\xff]{0,9}[\x00-\x7f])" * 2)

Field = tuple[int, str] | tuple[int, str, bool | int | float | str]
"""A field's number, its type, and its default if that is not zero.

The type is one of protobuf's scalars, or a message or enum of the same table. `repeated` or `packed` may
stand before it; they are written differently, but either reads both encodings.
"""


def build(
    messages: Mapping[str, Mapping[str, Field]], enums: Mapping[str, Mapping[str, int]] | None = None
) -> dict[str, Any]:
    """Returns each message's class by its name. It imports protobuf, so call it lazily, and cache the result.

    The messages follow proto2, which also reads what proto3 wrote: `HasField` works for every single field,
    an enum value that is not listed is kept as an unknown field, and a string that is not UTF-8 reads as
    bytes. A map is a repeated message with the fields `key` (1) and `value` (2).

    Example:
        classes = build(
            {
                "Shape": {"dim": (1, "packed int64")},
                "Tensor": {"name": (1, "string"), "shape": (2, "Shape"), "kind": (3, "Kind", "FLOAT")},
            },
            enums={"Kind": {"HALF": 0, "FLOAT": 1}},
        )
        tensor = classes["Tensor"].FromString(data)  # Raises google.protobuf.message.DecodeError.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    enums = enums or {}
    file = descriptor_pb2.FileDescriptorProto(name="table.proto", package="table", syntax="proto2")
    for name, values in enums.items():
        # An enum's values share the scope around it, so each enum gets a message to itself.
        enum = file.message_type.add(name=name).enum_type.add(name="Values")
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for label, (number, declared, *default) in fields.items():
            repetition, _, kind = declared.rpartition(" ")
            field = message.field.add(name=label, number=number)
            field.label = field.LABEL_REPEATED if repetition else field.LABEL_OPTIONAL
            if repetition == "packed":
                field.options.packed = True
            if kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".table.{kind}"
            elif kind in enums:
                field.type, field.type_name = field.TYPE_ENUM, f".table.{kind}.Values"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if default:
                field.default_value = str(default[0]).lower() if kind == "bool" else str(default[0])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"table.{name}"))
        for name in messages
    }


def leading_fields(data: bytes) -> list[tuple[int, int | bytes, int]]:
    """The top-level fields of a message whose end may be missing, which protobuf itself cannot parse.

    Each is its number, its value (an integer, or as much of its bytes as there is) and its declared length.
    The list ends before anything else. It serves to recognise a file by its start.
    """
    fields: list[tuple[int, int | bytes, int]] = []
    at = 0
    while found := _TWO_VARINTS.match(data, at):
        tag, value = (sum((b & 127) << 7 * i for i, b in enumerate(part)) for part in found.groups())
        if tag & 7 not in (0, 2):
            break
        length = value if tag & 7 else 0
        fields.append((tag >> 3, data[found.end() : found.end() + length] if tag & 7 else value, length))
        at = min(found.end() + length, len(data))
    return fields

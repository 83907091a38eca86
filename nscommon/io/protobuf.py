"""Protobuf message classes from short declarations, and columnar decoding of many messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

_SEPARATOR = -0x5EBA_2A70_2000_0001
"""Follows each message's value in a column, so that an omitted field can be detected."""


def build_message_classes(declarations: Mapping[str, str]) -> dict[str, Any]:
    """Build classes from field lists such as `bytes name 2, *Line lines 3`, where `*` repeats."""
    file = descriptor_pb2.FileDescriptorProto(name="declarations.proto")
    for message_name, fields in declarations.items():
        message = file.message_type.add(name=message_name)
        for declaration in fields.split(", "):
            type_name, name, number = declaration.removeprefix("*").split()
            label = "LABEL_REPEATED" if declaration.startswith("*") else "LABEL_OPTIONAL"
            types: Any = {"type": f"TYPE_{type_name.upper()}"}
            if type_name in declarations:
                types = {"type": "TYPE_MESSAGE", "type_name": f".{type_name}"}
            message.field.add(name=name, number=int(number), label=label, **types)
    return message_factory.GetMessages([file])


def decode_columns(message_class: Any, messages: list[bytes], *fields: str, **extra: Any) -> Any:
    """Return the merged `messages`, then for each integer field its value in each message, or 0.

    Concatenating serialized messages merges them. So if `message_class` declares `fields` as
    repeated, one parse yields whole columns. The values in `extra` also follow each message.
    """
    separator = message_class(**{name: [_SEPARATOR] for name in fields}, **extra)
    merged = message_class.FromString(separator.SerializeToString().join([*messages, b""]))
    columns = []
    for values in (np.array(getattr(merged, name), np.int64) for name in fields):
        previous = values[np.flatnonzero(values == _SEPARATOR) - 1]
        if len(previous) != len(messages):
            raise DecodeError
        columns.append(np.where(previous == _SEPARATOR, 0, previous))
    return merged, *columns

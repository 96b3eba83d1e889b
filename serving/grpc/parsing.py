"""Parses a client's message, unless that would stop every stream.

protobuf holds the interpreter's lock while it parses, and ten million empty submessages fit in 20 MB. So the fields of
a large message are counted first, by code that other threads can interrupt.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from serving.grpc.errors import invalid

_MAX_FIELDS = 1 << 18
_MAX_NUMBER_LIST_BYTES = 4 << 20
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # wire types


async def parse[Parsed: Message](raw: bytes, deserialize: Callable[[bytes], Parsed]) -> Parsed:
    descriptor: Any = deserialize(b"").DESCRIPTOR
    try:
        if len(raw) > 2 * _MAX_FIELDS:  # a field takes two bytes at least
            await asyncio.to_thread(_check_size, raw, descriptor)
        return deserialize(raw)
    except (DecodeError, IndexError):
        raise invalid(f"The message is not a valid {descriptor.full_name}.") from None


def _check_size(raw: bytes, root: Descriptor) -> None:
    count, unread = 0, [(root, 0, len(raw))]
    while unread:
        descriptor, position, end = unread.pop()
        while position < end:
            tag, position = _varint(raw, position)
            field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
            name = f"{field.name if field else tag >> 3} of {descriptor.name}"
            if (count := count + 1) > _MAX_FIELDS:
                raise invalid(f"The message is too large: it has over {_MAX_FIELDS} fields, such as {name}.")
            if wire_type == _VARINT:
                _, position = _varint(raw, position)
            elif wire_type in (_FIXED32, _FIXED64):
                position += 4 if wire_type == _FIXED32 else 8
            elif wire_type == _DELIMITED:
                length, start = _varint(raw, position)
                position = start + length
                if field is None or field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
                    continue
                if field.message_type is not None:
                    unread.append((field.message_type, start, position))
                elif length > _MAX_NUMBER_LIST_BYTES:
                    raise invalid(f"The list {name} is too long: it takes over {_MAX_NUMBER_LIST_BYTES} bytes.")
            else:
                raise DecodeError


def _varint(raw: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for offset in range(10):
        byte = raw[position + offset]
        value |= (byte & 0x7F) << (7 * offset)
        if byte < 0x80:
            return value, position + offset + 1
    raise DecodeError

"""Parsing and checking a client's message, as both services do."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from hybridlm import SamplingParams, StructuredOutputsParams
from serving.server.refusal import invalid
from serving.server.stop_strings import check_stop

_MAX_FIELDS = 1 << 18
_MAX_DECIDE_FIELDS = 1 << 19  # 400 questions with 255 described choices have over 300,000
_MAX_NUMBER_LIST_BYTES = 4 << 20
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # wire types


async def parse[Parsed: Message](raw: bytes, deserialize: Callable[[bytes], Parsed]) -> Parsed:
    """protobuf holds the interpreter's lock while it parses, and ten million empty submessages fit in 20 MB.

    That would stop every stream. So the fields of a large message are counted first, by code that can be interrupted.
    """
    descriptor: Any = deserialize(b"").DESCRIPTOR
    try:
        if len(raw) > 2 * _MAX_FIELDS:  # a field takes two bytes at least
            await asyncio.to_thread(_check_size, raw, descriptor)
        return deserialize(raw)
    except (DecodeError, IndexError):
        raise invalid(f"The message is not a valid {descriptor.full_name}.") from None


def _check_size(raw: bytes, root: Descriptor) -> None:
    count, unread = 0, [(root, 0, len(raw))]
    most = _MAX_DECIDE_FIELDS if root.name == "DecideRequest" else _MAX_FIELDS
    while unread:
        descriptor, position, end = unread.pop()
        while position < end:
            tag, position = _varint(raw, position)
            field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
            name = f"{field.name if field else tag >> 3} of {descriptor.name}"
            if (count := count + 1) > most:
                raise invalid(f"The message is too large: it has over {most} fields, such as {name}.")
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


CONSTRAINT_FIELDS = ("json_schema", "json_object", "regex", "choice", "grammar")


def set_fields(message: Message, supported: Collection[str] | None = None) -> dict[str, Any]:
    """The fields that are set, by name. One that is not `supported`, or is of a later protocol, is refused."""
    if unknown := UnknownFieldSet(message):
        raise ValueError(f"Field number {unknown[0].field_number} of {message.DESCRIPTOR.name} is not supported.")
    fields = {field.name: value for field, value in message.ListFields()}
    for name in fields:
        if supported is not None and name not in supported:
            raise ValueError(f"The field {name} of {message.DESCRIPTOR.name} is not supported.")
    return fields


def sampling_params(fields: Mapping[str, Any]) -> SamplingParams:
    """From the set fields of either protocol's message, which bear the names of the settings."""
    check_stop(stop := fields.get("stop", ()))
    lists = {"stop": list(stop), "stop_token_ids": list(set(fields.get("stop_token_ids", ())))}
    if "allowed_token_ids" in fields:
        lists["allowed_token_ids"] = list(set(fields["allowed_token_ids"]))
    settings: dict[str, Any] = {"max_tokens": None, **fields, **lists}
    return SamplingParams(**settings)


def structured_outputs(fields: Mapping[str, Any]) -> StructuredOutputsParams:
    """From those of `CONSTRAINT_FIELDS` that are set, which both protocols have."""
    return StructuredOutputsParams(
        json=fields.get("json_schema"),
        json_object=fields.get("json_object"),
        regex=fields.get("regex"),
        grammar=fields.get("grammar"),
        choice=list(set_fields(fields["choice"]).get("choices", ())) if "choice" in fields else None,
    )


def token_ids(ids: Any, max_model_len: int) -> list[int]:
    """Copying millions of ids would hold the interpreter's lock. The exact limit comes later, with markers removed."""
    if len(ids) > max_model_len + (1 << 16):
        raise ValueError(f"The prompt is too long: it has {len(ids)} tokens, and max_model_len is {max_model_len}.")
    return list(ids)

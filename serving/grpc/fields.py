"""Checks on a client's message that both services make."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from hybridlm import SamplingParams, StructuredOutputsParams

# The engine's thread looks for each stop string at each token, so many or long ones would slow every stream.
_MAX_STOP_STRINGS = 64
_MAX_STOP_LENGTH = 1024

CONSTRAINT_FIELDS = ("json_schema", "json_object", "regex", "choice")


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
    stop = fields.get("stop", ())
    if len(stop) > _MAX_STOP_STRINGS or any(len(text) > _MAX_STOP_LENGTH for text in stop):
        raise ValueError(f"stop may hold at most {_MAX_STOP_STRINGS} strings of {_MAX_STOP_LENGTH} characters.")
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
        choice=list(set_fields(fields["choice"]).get("choices", ())) if "choice" in fields else None,
    )


def token_ids(ids: Any, max_model_len: int) -> list[int]:
    """Copying millions of ids would hold the interpreter's lock. The exact limit comes later, with markers removed."""
    if len(ids) > max_model_len + (1 << 16):
        raise ValueError(f"The prompt is too long: it has {len(ids)} tokens, and max_model_len is {max_model_len}.")
    return list(ids)

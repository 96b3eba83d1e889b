"""Reads the input of a decision as the messages of a chat. It needs no model."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from hybridlm.inputs.validation import FieldError, describe


def as_inputs(inputs: Any) -> list[Any]:
    """A string or a list of items is one input. A list of strings or of lists is many."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    listed = list(inputs)
    return listed if not listed or isinstance(listed[0], str | list | tuple) else [listed]


def read_input(value: object) -> list[dict[str, Any]]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not (isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value)):
        raise FieldError(f"input must be a string or a list of messages, not {describe(value)}.", "input")
    return [dict(item) for item in value]


def json_text(data: object, name: str) -> str:
    try:
        return json.dumps(data, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise FieldError(f"{name} must be JSON.", name) from None

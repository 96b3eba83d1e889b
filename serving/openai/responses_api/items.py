"""The items of a response's input or of a conversation, which have ids and may refer to earlier ones."""

import uuid
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from hybridlm.engine import items as shared

type Item = dict[str, Any]

_ID_PREFIXES = MappingProxyType(
    {
        "message": "msg",
        "reasoning": "rs",
        **dict.fromkeys(("function_call", "custom_tool_call"), "fc"),
        **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "fco"),
    }
)


def new_id(prefix: str) -> str:
    """An id is all that a client needs to read what is stored under it, so it must not be guessable."""
    return f"{prefix}_{uuid.uuid4().hex}"


def read_items(value: object, name: str, look_up: Callable[[str], Item]) -> list[Item]:
    """In the form that the API lists them. `look_up` resolves a reference to an earlier item."""
    return [_read_item(item, f"{name}[{index}]", look_up) for index, item in enumerate(shared.list_items(value, name))]


def _read_item(given: object, name: str, look_up: Callable[[str], Item]) -> Item:
    item = shared.present_fields(given, name)
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        return look_up(shared.text_of(item, "id", name))
    read = shared.read_item(item, name, shared.read_part)
    item_id = shared.text_of(item, "id", name) if "id" in item else new_id(_ID_PREFIXES[read["type"]])
    return {"id": item_id, "type": read["type"], "status": "completed", **read}


def as_messages(instructions: str | None, items: list[Item]) -> list[Item]:
    messages: list[Item] = []
    if instructions:
        messages.append({"role": "system", "content": [{"type": "text", "text": instructions}]})
    for item in items:
        shared.add_item(messages, item)
    return shared.with_plain_texts(messages)

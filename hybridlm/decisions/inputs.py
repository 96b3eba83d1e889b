"""Reads the input of a decision as the messages of a chat. It needs no model.

An input has OpenAI's items, or the messages and parts that `LLM.chat` takes. What comes out reads back as itself, so
a client may read an input before a server does.
"""

import json
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from typing import Any

from hybridlm.inputs import items
from hybridlm.inputs.breakpoints import take_checkpoint
from hybridlm.inputs.items import Item
from hybridlm.inputs.messages import image_of, prepare_tool_call
from hybridlm.inputs.validation import FieldError, utf8

_CHAT_KEYS = ("name", "reasoning_content", "reasoning", "thinking", "tool_calls", "tool_call_id")
"""Those of a chat's message that no item has."""
_MAX_CHECKED_ARGUMENTS = 1 << 16
"""Characters. Parsing holds the interpreter's lock, so longer ones are left to the engine, which bounds them first."""


def as_inputs(inputs: Any) -> list[Any]:
    """A string or a list of items is one input. A list of strings or of lists is many."""
    if not _is_list(inputs):
        return [inputs]
    listed = list(inputs)
    return listed if not listed or isinstance(listed[0], str) or _is_list(listed[0]) else [listed]


def read_input(value: object) -> list[Item]:
    """Raises FieldError. Images are not opened yet, and the arguments of calls stay as they were given."""
    listed = _listed(value)
    listed = items.list_items(list(map(_plain_item, listed)) if isinstance(listed, list) else value, "input")
    if not listed:
        raise FieldError("input is empty. Give a string, or at least one item.", "input")
    messages: list[Item] = []
    call_ids: set[str] = set()
    for index, given in enumerate(listed):
        name = f"input[{index}]"
        fields = items.present_fields(given, name)
        if fields.get("type", "message") == "message":
            _add_message(messages, fields, name)
            call_ids.update(str(call.get("id")) for call in fields.get("tool_calls", ()))
            continue
        item = items.read_item(fields, name, _read_part)
        for key in (key for key, text in item.items() if isinstance(text, str)):
            _check_text(item[key], f"{name}.{key}")
        if item["type"] == "function_call":
            _check_call(item, name, f"{name}.arguments")
        if "output" in item and item["call_id"] not in call_ids:
            raise items.wrong(f"{name}.call_id", "the call_id of an earlier call", item["call_id"])
        call_ids.update([item["call_id"]] if "call_id" in item else [])
        items.add_item(messages, item)
    return items.with_plain_texts(messages)


def json_text(data: object, name: str) -> str:
    """How the model reads the data of an `input_json` part. The keys keep their order."""
    if not isinstance(data, dict | list | tuple):
        raise items.wrong(name, "a JSON object or a list", data)
    try:
        text = json.dumps(data, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise FieldError(f"{name} must be JSON: {str(error)[:100]}.", name) from None
    _check_text(text, name)
    return text


def _add_message(messages: list[Item], fields: Item, name: str) -> None:
    role, extras = fields.get("role"), {key: fields[key] for key in _CHAT_KEYS if fields.get(key, []) != []}
    if role not in (*items.ROLES, "tool"):
        raise items.wrong(f"{name}.role", "user, assistant, system, developer or tool", role)
    if not isinstance(fields.get("tool_calls", []), list):
        raise items.wrong(f"{name}.tool_calls", "a list", fields["tool_calls"])
    for index, call in enumerate(fields.get("tool_calls", [])):
        _check_call(call, name, f"{name}.tool_calls[{index}]")
        if call.get("id") is not None:
            _check_text(call["id"], f"{name}.tool_calls[{index}].id")
    for key in (key for key in extras if key != "tool_calls"):
        _check_text(extras[key], f"{name}.{key}")
    for alias in (alias for alias in ("reasoning", "thinking") if alias in extras):
        extras.setdefault("reasoning_content", extras.pop(alias))
    content = fields.get("content", [] if role == "assistant" and extras else None)
    parts = items.read_parts(content, f"{name}.content", role, _read_part)
    if (checkpoint := _checkpoint(fields, name)) and parts:
        parts[-1] |= checkpoint
    if extras or role == "tool":
        messages.append({"role": role, "content": list(map(items.chat_part, parts)), **extras})
    else:
        items.add_item(messages, {"type": "message", "role": role, "content": parts})


def _read_part(given: object, name: str, role: str) -> Item:
    part = items.present_fields({"text": given} if isinstance(given, str) else _plain(given), name)
    checkpoint = _checkpoint(part, name)
    if part.get("type") == "input_json":
        part = {"text": json_text(part.get("data"), f"{name}.data")}
    try:
        image = None if "file_id" in part else image_of(part, name)
    except ValueError as error:
        raise FieldError(str(error), name) from None
    if image is not None:  # the engine's options set an image's size, whatever its detail is
        return {"type": "input_image", "image_url": image, "detail": "auto"} | checkpoint
    read = items.read_part({"type": "text"} | part, name, role)
    _check_text(read["text"], name)
    return read | checkpoint


def _check_text(value: object, name: str) -> None:
    if not isinstance(value, str):
        raise items.wrong(name, "a string", value)
    try:
        utf8(value, name)
    except ValueError as error:
        raise FieldError(str(error), name) from None


def _check_call(call: object, name: str, param: str) -> None:
    """The engine checks it too, but knows only the chat, whose messages are not the input's items."""
    match call:
        case {"function": {"arguments": str(text)}} | {"arguments": str(text)} if len(text) > _MAX_CHECKED_ARGUMENTS:
            return
    try:
        prepared = prepare_tool_call(call, name)
    except ValueError as error:
        raise FieldError(str(error), param) from None
    _check_text(prepared.get("function", prepared)["name"], param)


def _checkpoint(fields: Item, name: str) -> Item:
    """Takes a breakpoint in either spelling out of `fields`, and returns it in OpenAI's."""
    try:
        return {"prompt_cache_breakpoint": {"mode": "explicit"}} if take_checkpoint(fields, name) else {}
    except ValueError as error:
        raise FieldError(str(error), str(error).partition(" ")[0]) from None


def _plain_item(given: object) -> object:
    """A copy whose parts and calls are in lists of their own."""
    if not isinstance(item := _plain(given), dict):
        return item
    lists = {key: _listed(item[key]) for key in ("content", "output", "summary", "tool_calls") if key in item}
    if isinstance(lists.get("tool_calls"), list):
        lists["tool_calls"] = list(map(_plain, lists["tool_calls"]))
    return item | lists


def _plain(value: Any) -> Any:
    """OpenAI's client returns items as pydantic models."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.model_dump() if hasattr(value, "model_dump") else value


def _listed(value: Any) -> Any:
    """One item too many is enough for a refusal."""
    return list(islice(value, items.MAX_ITEMS + 1)) if _is_list(value) else value


def _is_list(value: object) -> bool:
    is_one = isinstance(value, str | bytes | Mapping | Set) or hasattr(value, "model_dump")
    return isinstance(value, Iterable) and not is_one

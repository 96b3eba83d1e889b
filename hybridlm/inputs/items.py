"""The items of OpenAI's `input`, as responses and decisions have it: checked, and turned into a chat's messages."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from hybridlm.inputs.validation import FieldError, describe

type Item = dict[str, Any]
type PartReader = Callable[[object, str, str], Item]
"""Takes a part, its name in messages, and the role that says it."""

MAX_ITEMS = 16_384
"""Of a prompt or a conversation. Each part of an item counts as one too."""
ROLES = ("user", "assistant", "system", "developer")
_LISTS_OF_PARTS = ("content", "summary", "output")
_CHECKPOINTS = ("prompt_cache_breakpoint", "cache_control")


def list_items(value: object, name: str) -> list[Any]:
    """A string is one message of the user. The items are counted, and not yet read."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise wrong(name, "a string or a list of items", value)
    check_count(value, name)
    return value


def check_count(items: list[Any], name: str) -> None:
    members = (item.get(key) for item in items[:MAX_ITEMS] if isinstance(item, dict) for key in _LISTS_OF_PARTS)
    if len(items) + sum(len(parts) for parts in members if isinstance(parts, list)) > MAX_ITEMS:
        raise FieldError(f"With {name}, there are more than {MAX_ITEMS:,} items and parts of items.", param=name)


def present_fields(item: object, name: str) -> Item:
    if not isinstance(item, dict):
        raise wrong(name, "an object", item)
    return {key: value for key, value in item.items() if value is not None}


def read_item(item: Item, name: str, part_reader: PartReader) -> Item:
    """From `present_fields`, to the form in which the Responses API lists it, without an id and a status."""
    match kind := item.get("type", "message"):
        case "message":
            if (role := item.get("role")) not in ROLES:
                raise wrong(f"{name}.role", "user, assistant, system or developer", role)
            read = {"role": role, "content": read_parts(item.get("content"), f"{name}.content", role, part_reader)}
        case "reasoning":
            read = {key: _thoughts(item, key, name) for key in ("summary", "content")}
            if item.get("encrypted_content") and not any(read.values()):
                message = f"{name}.encrypted_content cannot be read here. Send the reasoning as content."
                raise FieldError(message, param=f"{name}.encrypted_content")
        case "function_call" | "custom_tool_call":
            keys = "call_id", "name", "arguments" if kind == "function_call" else "input", *item.keys() & {"namespace"}
            read = {key: text_of(item, key, name) for key in keys}
        case "function_call_output" | "custom_tool_call_output":
            output = item.get("output")
            output = output if isinstance(output, str) else read_parts(output, f"{name}.output", "tool", part_reader)
            read = {"call_id": text_of(item, "call_id", name), "output": output}
        case _:
            raise FieldError(f"{name} has the type {describe(kind)}, which is not supported.", param=f"{name}.type")
    return {"type": kind, **read}


def read_parts(content: object, name: str, role: str, part_reader: PartReader) -> list[Item]:
    if isinstance(content, str):
        content = [{"type": "input_text", "text": content}]
    if not isinstance(content, list):
        raise wrong(name, "a string or a list of parts", content)
    return [part_reader(part, f"{name}[{index}]", role) for index, part in enumerate(content)]


def read_part(part: object, name: str, role: str) -> Item:
    if not isinstance(part, dict):
        raise wrong(name, "an object", part)
    match kind := part.get("type"):
        case "input_text" | "output_text" | "text" | "refusal":
            text = text_of(part, "refusal" if kind == "refusal" else "text", name)
            form: Item = {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}
            return form | {"text": text} | checkpoint_of(part)
        case "input_image" if part.get("file_id") is not None:
            message = f"{name}.file_id is not supported. Send the image as a data URL in image_url."
            raise FieldError(message, param=f"{name}.file_id")
        case "input_image":
            url = text_of(part, "image_url", name)
            return {"type": kind, "image_url": url, "detail": part.get("detail") or "auto"} | checkpoint_of(part)
    raise FieldError(f"{name} has the type {describe(kind)}, which is not supported.", param=f"{name}.type")


def checkpoint_of(part: Item) -> Item:
    return {key: part[key] for key in _CHECKPOINTS if part.get(key) is not None}


def _thoughts(item: Item, key: str, name: str) -> list[Item]:
    parts, kind = item.get(key, []), "summary_text" if key == "summary" else "reasoning_text"
    if not isinstance(parts, list):
        raise wrong(f"{name}.{key}", "a list of parts", parts)
    return [{"type": kind, "text": text_of(part, "text", f"{name}.{key}[{at}]")} for at, part in enumerate(parts)]


def text_of(holder: object, key: str, name: str) -> str:
    if not isinstance(value := holder.get(key) if isinstance(holder, dict) else None, str):
        raise wrong(f"{name}.{key}", "a string", value)
    return value


def wrong(name: str, expected: str, value: object) -> FieldError:
    return FieldError(f"{name} must be {expected}, not {describe(value)}.", param=name)


def full_name(named: Mapping[str, Any]) -> str:
    """Of a tool or a call. A chat has no namespaces, so one prefixes the names of its tools."""
    return f"{named['namespace']}.{named['name']}" if named.get("namespace") else named["name"]


def add_item(messages: list[Item], item: Item) -> None:
    """Continues a chat with an item from `read_item`. One turn's reasoning, text and calls become one message."""
    match item:
        case {"output": output}:
            content = output if isinstance(output, str) else [chat_part(part) for part in output]
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            _add_message(messages, role, [chat_part(part) for part in item["content"]])
        case _:
            _add_to_turn(messages, item)


def with_plain_texts(messages: list[Item]) -> list[Item]:
    """Of a chat that has all its items."""
    return [message | {"content": _plain(message["content"])} for message in messages]


def _plain(content: str | list[Item]) -> str | list[Item]:
    """Bare text as one string, which every template reads in the same way."""
    if isinstance(content, list) and len(content) <= 1 and all(part.keys() == {"type", "text"} for part in content):
        return "".join(part["text"] for part in content)
    return content


def chat_part(part: Item) -> Item:
    if part["type"] == "input_image":
        image = {"url": part["image_url"], "detail": part["detail"]}
        return {"type": "image_url", "image_url": image} | checkpoint_of(part)
    return {"type": "text", "text": part["text"]} | checkpoint_of(part)


def _add_message(messages: list[Item], role: str, parts: list[Item]) -> None:
    """Clients send `instructions` and a developer message together, where many templates allow one system message."""
    if role == "user" or len(messages) != 1 or messages[0]["role"] not in ("system", "developer"):
        messages.append({"role": role, "content": parts})
        return
    earlier = messages[0]["content"]
    if earlier and parts and "text" in parts[0]:
        before = earlier.pop()["text"] if earlier[-1].keys() == {"type", "text"} else ""
        parts[0]["text"] = f"{before}\n\n{parts[0]['text']}"
    earlier += parts


def _add_to_turn(messages: list[Item], item: Item) -> None:
    if not messages or messages[-1]["role"] != "assistant" or _starts_a_turn(item, messages[-1]):
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if item["type"] == "reasoning":
        turn["reasoning_content"] = "\n".join(part["text"] for part in item["content"] or item["summary"])
    elif "call_id" in item:
        arguments = item["arguments"] if item["type"] == "function_call" else _custom_arguments(item["input"])
        function = {"name": full_name(item), "arguments": arguments}
        turn.setdefault("tool_calls", []).append({"id": item["call_id"], "type": "function", "function": function})
    else:
        turn["content"] += [chat_part(part) for part in item["content"]]


def _custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def _starts_a_turn(item: Item, turn: Item) -> bool:
    """Reasoning opens a turn. Text may stand on both sides of a call, but two texts in a row are two turns."""
    follows_text = bool(turn["content"]) and "tool_calls" not in turn
    return item["type"] == "reasoning" or (item["type"] == "message" and follows_text)

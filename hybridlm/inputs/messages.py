"""Checks a chat's messages, and puts them in the form that templates expect."""

import json
from typing import Any

from hybridlm.inputs.errors import describe, summarize

_MEDIA = ("image", "video", "audio")


def prepare_message(message: Any, index: int) -> dict[str, Any]:
    """A checked copy of `message`, which is plain data, with its content filled in and its tool arguments parsed."""
    name = f"messages[{index}]"
    if not isinstance(message, dict):
        raise ValueError(f"{name} must be a dict with 'role' and 'content', not {describe(message)}.")
    prepared = {key: value for key, value in message.items() if value is not None}
    if not isinstance(prepared.get("role"), str) or not prepared["role"]:
        raise ValueError(f"{name} needs a 'role' that is a non-empty string.")
    if "content" not in message and prepared["role"] != "assistant":
        raise ValueError(f"{name} needs 'content'.")
    if not isinstance(prepared.get("reasoning_content", ""), str):
        raise ValueError(f"The reasoning_content of {name} must be a string.")

    content = prepared.setdefault("content", "")
    if isinstance(content, list):
        prepared["content"] = [_text_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise ValueError(f"The content of {name} must be a string, a list of parts or None, not {describe(content)}.")

    calls = prepared.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError(f"The tool_calls of {name} must be a list, not {describe(calls)}.")
    if calls:
        prepared["tool_calls"] = [_tool_call(call, name) for call in calls]
    return prepared


def join_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its text parts on lines of one string, for a template that cannot read parts."""
    if isinstance(message["content"], str):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _text_part(part: Any, name: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise ValueError(f"A content part of {name} must be a dict, not {describe(part)}.")
    kind = part.get("type", "text")
    labels = [label for label in (kind, *part) if isinstance(label, str)]
    for medium in _MEDIA:
        if any(medium in label for label in labels):
            raise ValueError(f"{name} has a part with {medium} content, which is not supported: prompts are text only.")
    if kind != "text":
        raise ValueError(f"{name} has a content part of type {describe(kind)}, which is not supported.")
    if not isinstance(part.get("text"), str):
        raise ValueError(f"A text part of {name} needs a 'text' that is a string.")
    return {**part, "type": "text"}


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"Each of the tool_calls of {name} must be a dict with a function 'name'.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The tool call arguments of {name} are not valid JSON. {summarize(error)}") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"The tool call arguments of {name} must be a JSON object, not {describe(arguments)}.")
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function

"""Checkpoints in the form that OpenAI's and Anthropic's clients send: a key on a content part, a message or a tool."""

from collections.abc import Mapping
from typing import Any

from hybridlm.inputs.validation import describe

type Path = tuple[Any, ...]
"""The indices and keys that lead to a value."""

# Each key's one required field, with its one value.
_FORMS = {"prompt_cache_breakpoint": ("mode", "explicit"), "cache_control": ("type", "ephemeral")}


def take_from_message(message: Any, index: int) -> list[Path]:
    """Removes the keys, and returns the paths from the message to the content or the parts that end at a checkpoint.

    Only `message` itself is changed. A list or a dict in it is replaced by a copy.
    """
    if not isinstance(message, dict):
        return []
    name = f"messages[{index}]"
    at_end = take_checkpoint(message, name)
    at_end |= bool(_take_from_items(message, "tool_calls", name))
    places = _take_from_items(message, "content", name)
    content = message.get("content")
    if not (isinstance(content, list) and content):
        return [("content",)] if at_end else []
    if at_end and len(content) - 1 not in places:
        places.append(len(content) - 1)
    return [("content", place) for place in places]


def take_from_tool(tool: dict[Any, Any], index: int) -> list[Path]:
    """Removes the keys in place. A template writes a tool in its own way, so its last string stands for its end."""
    function = tool.get("function")
    is_marked = take_checkpoint(tool, f"tools[{index}]")
    if isinstance(function, dict):
        is_marked |= take_checkpoint(function, f"tools[{index}].function")
    if not is_marked:
        return []
    path = _last_string({"function": function} if isinstance(function, dict) else tool)
    return [path] if path else []


def _take_from_items(message: dict[Any, Any], key: str, name: str) -> list[int]:
    items, places = message.get(key), []
    if isinstance(items, list) and any(isinstance(item, dict) and not _FORMS.keys().isdisjoint(item) for item in items):
        message[key] = items = [dict(item) if isinstance(item, dict) else item for item in items]
        for place, item in enumerate(items):
            if isinstance(item, dict) and take_checkpoint(item, f"{name}.{key}[{place}]"):
                places.append(place)
    return places


def take_checkpoint(fields: dict[Any, Any], name: str) -> bool:
    """Removes the keys, and says whether there was one. An error begins with the name of the field at fault."""
    found = False
    for key, (required, expected) in _FORMS.items():
        if (value := fields.pop(key, None)) is None:
            continue
        if not isinstance(value, Mapping) or value.get(required) != expected:
            given = f"its {required} is {describe(value.get(required))}" if isinstance(value, Mapping) else None
            raise ValueError(
                f'{name}.{key} must be {{"{required}": "{expected}"}}, but {given or f"it is {describe(value)}"}.'
            )
        if not isinstance(value.get("ttl"), str | None):
            raise ValueError(f'{name}.{key}.ttl must be a string such as "30m", not {describe(value["ttl"])}.')
        found = True
    return found


def _last_string(value: Any) -> Path | None:
    if isinstance(value, str):
        return ()
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in reversed(list(items)):
        if (path := _last_string(item)) is not None:
            return (key, *path)
    return None

"""Takes a chat's answer apart into thinking, text and tool calls."""

import json
import re
from typing import Any, NamedTuple

from hybridlm.engine import Tokenizer

_PROMPT_END = 16
"""Enough tokens for a think tag and the white space after it, even if each is one character."""
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_PYTHON_CONSTANTS = (("True", "true"), ("False", "false"), ("None", "null"))  # as templates print them


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def end_of_prompt(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """A template may ignore the switch for thinking, so only this tells whether an answer starts inside a thought."""
    return str(tokenizer.decode(token_ids[-_PROMPT_END:]))


def split_thinking(text: str, prompt_end: str) -> tuple[str | None, str]:
    """The thinking, if the prompt or the answer opens a think block, and what follows it."""
    if text.lstrip().startswith("<think>"):
        text = text.lstrip().removeprefix("<think>")
    elif not prompt_end.rstrip().endswith("<think>"):
        return None, text
    thinking, _, rest = text.partition("</think>")
    return thinking.strip(), rest.lstrip("\n")


def split_tool_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[ToolCall]]:
    """A call that is cut off or malformed stays in the text."""
    calls = []

    def take(block: re.Match[str]) -> str:
        call = _from_tags(block[1].strip(), tools) or _from_json(block[1])
        if call is None:
            return block[0]
        calls.append(call)
        return ""

    rest = _CALL.sub(take, text)
    return (rest.strip() if calls else text), calls


def _from_json(text: str) -> ToolCall | None:
    match _json_or_text(text):
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
    return None


def _from_tags(text: str, tools: list[dict[str, Any]]) -> ToolCall | None:
    function = _FUNCTION.fullmatch(text)
    if function is None or _PARAMETER.sub("", function[2]).strip():
        return None
    name = function[1]
    parameters = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schemas = properties if isinstance(properties, dict) else {}
    return ToolCall(name, {key: _typed(value, schemas.get(key)) for key, value in _PARAMETER.findall(function[2])})


def _typed(text: str, schema: Any) -> Any:
    """Tags hold strings without quotes, so only the schema tells 5 from "5"."""
    types = _types(schema)
    value = _json_or_text(dict(_PYTHON_CONSTANTS).get(text.strip(), text))
    if value is None and "null" in types:
        return None
    return text if "string" in types or schema is None else value


def _types(schema: Any) -> list[object]:
    match schema:
        case {"type": list(types)}:
            return types
        case {"type": kind}:
            return [kind]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [kind for option in options for kind in _types(option)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


def _json_or_text(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than strict JSON holds
    except (ValueError, RecursionError):
        return text
    return value

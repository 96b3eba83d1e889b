"""Tools as a chat's functions. A custom tool takes one string, and a namespace prefixes the names of its tools."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hybridlm.engine import describe, full_name
from serving.openai import spelling
from serving.openai.errors import ApiError

_NOT_FOR_THE_MODEL = ("type", "format", "allowed_callers", "async", "defer_loading", "output_schema")


class Tools:
    def __init__(self, tools: list[Any]) -> None:
        self.functions: list[dict[str, Any]] = []
        self._calls: dict[str, dict[str, str]] = {}
        for place, tool in _flattened(tools, "tools"):
            function = {key: value for key, value in tool.items() if key not in (*_NOT_FOR_THE_MODEL, "namespace")}
            function["name"] = full_name(tool)
            if tool["type"] == "custom":
                function |= _one_string(tool, place)
            self.functions.append({"type": "function", "function": function})
            kind = "custom_tool_call" if tool["type"] == "custom" else "function_call"
            self._calls[function["name"]] = {"type": kind} | {k: tool[k] for k in ("name", "namespace") if k in tool}

    def call_of(self, name: str) -> dict[str, str]:
        """The type and the names of the item for a call, which may be to a function that the model made up."""
        return self._calls.get(name, {"type": "function_call", "name": name})


def custom_input(arguments: str) -> str:
    return json.loads(arguments)["input"]


def chat_choice(choice: Any) -> object:
    match choice:
        case {"type": "function" | "custom", "name": str()}:
            return {"type": "function", "function": {"name": full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = [chat_choice(tool) for _, tool in _flattened(tools, "tool_choice.tools")]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        case None | str() | {"type": "function", "function": dict()}:
            return choice
    raise ApiError("tool_choice must be auto, none, required, a tool by name, or allowed_tools.", param="tool_choice")


def _flattened(tools: list[Any], name: str, namespace: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each tool with its place in the body."""
    for index, tool in enumerate(tools):
        place = f"{name}[{index}]"
        match tool:
            case {"type": "function" | "custom", "name": str()}:
                yield place, spelling.present({"namespace": namespace, **tool})
            case {"type": "namespace", "name": str(inner), "tools": list(members)} if namespace is None:
                yield from _flattened(members, f"{place}.tools", inner)
            case {"type": kind} if kind not in ("function", "custom", "namespace"):
                message = f"{place} has the type {describe(kind)}, which is not supported: the server runs no tools."
                raise ApiError(message, param=f"{place}.type")
            case _:
                raise ApiError(f'{place} must be {{"type": "function", "name": ..., "parameters": ...}}.', param=place)


def _one_string(tool: Mapping[str, Any], place: str) -> dict[str, Any]:
    """It is strict, so that each call has its input."""
    if tool.get("format", {"type": "text"}) != {"type": "text"}:
        raise ApiError(f"{place}.format is not supported, other than text.", param=f"{place}.format")
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return {"parameters": schema | {"additionalProperties": False}, "strict": True}

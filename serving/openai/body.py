"""The body of a chat or a completions request, checked as far as that needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from hybridlm import SamplingParams, StructuredOutputsParams
from hybridlm.engine import MAX_COMPLETIONS, boolean, describe, integer, unsupported

_SAMPLING = (
    *("n", "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "skip_special_tokens"),
    *("allowed_token_ids", "prompt_logprobs", "prompt_logprob_start"),
)
_TEMPLATE = ("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "cache_salt")
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "priority", "request_id"),
)
_COMMON = (*_SAMPLING, *_WITHOUT_EFFECT, "logprobs", "response_format", "structured_outputs")
_CHAT_FIELDS = (
    *(*_COMMON, *_TEMPLATE, "messages", "max_completion_tokens", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
_COMPLETION_FIELDS = (*_COMMON, "prompt", "cache_salt")
# Fields that we lack, each with the value that asks for nothing.
_NEUTRAL: Mapping[str, object] = MappingProxyType(
    {
        "stream": False,
        "echo": False,
        "suffix": "",
        "best_of": 1,
        "modalities": ["text"],
        "use_beam_search": False,
        "length_penalty": 1,
        "bad_words": [],
    }
)
_CONSTRAINTS = ("json", "json_object", "regex", "choice")


@dataclass(frozen=True)
class Chat:
    settings: dict[str, Any]
    """The keywords of `SamplingParams` that the line sets. The defaults of the others depend on the model."""
    messages: Any
    options: dict[str, Any]
    """Keywords of `RequestFactory.from_chat`."""
    tools: list[dict[str, Any]]
    """Those that the model may call."""
    parallel_tool_calls: bool


@dataclass(frozen=True)
class Completions:
    settings: dict[str, Any]
    prompts: list[dict[str, Any]]


type Body = Chat | Completions


@dataclass(frozen=True)
class Reading:
    """How the answer is to be read. It outlives the body, whose text and images can be large."""

    is_chat: bool
    top_logprobs: int
    constrained: bool
    tools: list[dict[str, Any]]
    parallel_tool_calls: bool

    @classmethod
    def of(cls, body: Body) -> Self:
        tools, parallel = (body.tools, body.parallel_tool_calls) if isinstance(body, Chat) else ([], False)
        constrained = "structured_outputs" in body.settings
        return cls(isinstance(body, Chat), body.settings.get("logprobs", 0), constrained, tools, parallel)


def read_fields(is_chat: bool, fields: dict[str, Any]) -> Body:
    known = _CHAT_FIELDS if is_chat else _COMPLETION_FIELDS
    for name, value in fields.items():
        if name == "reasoning_effort":
            raise ValueError("reasoning_effort is not supported. Set enable_thinking in chat_template_kwargs.")
        if name not in known and (name not in _NEUTRAL or value != _NEUTRAL[name]):
            raise unsupported("chat field" if is_chat else "completions field", name[:100], known)
    if (required := "messages" if is_chat else "prompt") not in fields:
        raise ValueError(f"The body has no {required}.")
    settings = {name: fields[name] for name in _SAMPLING if name in fields}
    if (constraint := _constraint(fields)) is not None:
        settings["structured_outputs"] = constraint
    return _chat(fields, settings) if is_chat else _completions(fields, settings)


def _chat(fields: dict[str, Any], settings: dict[str, Any]) -> Chat:
    if "max_completion_tokens" in fields:
        settings["max_tokens"] = integer("max_completion_tokens", fields["max_completion_tokens"], 1)
    boolean("logprobs", with_logprobs := fields.get("logprobs", False))
    top_logprobs = integer("top_logprobs", fields.get("top_logprobs", 0), 0)
    if top_logprobs and not with_logprobs:
        raise ValueError("top_logprobs needs logprobs to be true.")
    if with_logprobs:
        settings["logprobs"] = top_logprobs
    params = _checked(settings)

    tools = _tools(fields)
    if tools and params.structured_outputs is not None:
        raise ValueError("tools cannot be called under response_format or structured_outputs. Leave one of them out.")
    boolean("parallel_tool_calls", parallel := fields.get("parallel_tool_calls", True))
    options = {name: fields[name] for name in _TEMPLATE if name in fields}
    return Chat(settings, fields["messages"], options, tools, parallel)


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    choice, tools = fields.get("tool_choice", "auto"), fields.get("tools", [])
    if choice not in ("auto", "none"):
        raise ValueError("tool_choice must be 'auto' or 'none'. Forcing a call is not supported.")
    if choice == "none":
        return []
    if not isinstance(tools, list):
        raise ValueError(f"tools must be a list, not {describe(tools)}.")
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError('Each of tools must be {"type": "function", "function": {"name": ...}}.')
        if function.get("strict"):
            raise ValueError("strict in tools is not supported: a call's arguments are not held to its schema.")
    return tools


def _completions(fields: dict[str, Any], settings: dict[str, Any]) -> Completions:
    if "logprobs" in fields:
        settings["logprobs"] = fields["logprobs"]
    params = _checked(settings)
    prompt = fields["prompt"]
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise ValueError("prompt must be a string, a list of token ids, or a list of those.")
    if len(prompts) * params.n > MAX_COMPLETIONS:
        raise ValueError(f"A line's prompts times n may be {MAX_COMPLETIONS} at most. Spread them over more lines.")
    salt = fields.get("cache_salt")
    return Completions(
        settings,
        [{"prompt" if isinstance(each, str) else "prompt_token_ids": each, "cache_salt": salt} for each in prompts],
    )


def _checked(settings: dict[str, Any]) -> SamplingParams:
    """With no limit of tokens where the line has none, as the model's default may leave room for `min_tokens`."""
    keywords: dict[str, Any] = {"max_tokens": None, **settings}
    return SamplingParams(**keywords)


def _constraint(fields: dict[str, Any]) -> StructuredOutputsParams | None:
    from_format = _response_format(fields.get("response_format", {"type": "text"}))
    given = fields.get("structured_outputs", {})
    if not isinstance(given, dict):
        raise ValueError(f"structured_outputs must be a JSON object, not {describe(given)}.")
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    for name in given:
        if name not in _CONSTRAINTS:
            raise unsupported("structured_outputs field", name[:100], _CONSTRAINTS)
    if from_format and given:
        raise ValueError("response_format and structured_outputs both constrain the answer. Give one of them.")
    return StructuredOutputsParams(**from_format, **given) if from_format or given else None


def _response_format(value: Any) -> dict[str, Any]:
    match value:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema"}:
            raise ValueError('A response_format of type json_schema needs "json_schema": {"schema": {...}}.')
    raise ValueError("response_format must be an object whose type is text, json_object or json_schema.")

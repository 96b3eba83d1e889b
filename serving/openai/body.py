"""The body of a chat or a completions request, checked as far as that needs no model."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from hybridlm import SamplingParams, StructuredOutputsParams
from hybridlm.engine import MAX_COMPLETIONS, describe, integer, unsupported
from serving.openai import spelling

type _Fields = Mapping[str, Callable[[str, Any], Any] | None]
"""The fields of a body, each with the reader of its spellings, or None if it is taken as it is written."""

_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "priority", "request_id"),
)
_COMMON: _Fields = MappingProxyType(
    {
        **dict.fromkeys(("n", "max_tokens", "min_tokens", "top_k", "seed", "best_of"), spelling.integer),
        **dict.fromkeys(("prompt_logprobs", "prompt_logprob_start"), spelling.integer),
        **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"), spelling.number),
        **dict.fromkeys(("repetition_penalty", "length_penalty"), spelling.number),
        **dict.fromkeys(("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"), spelling.boolean),
        **dict.fromkeys(("stream", "echo", "use_beam_search"), spelling.boolean),
        **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), spelling.token_ids),
        "logit_bias": spelling.biases,
        "structured_outputs": spelling.constraint,
        **dict.fromkeys(("stop", "response_format", "cache_salt", "suffix", "modalities", "bad_words")),
        **dict.fromkeys(_WITHOUT_EFFECT),
    }
)
_COMPLETIONS: _Fields = MappingProxyType({**_COMMON, "prompt": spelling.prompts, "logprobs": spelling.integer})
_CHAT: _Fields = MappingProxyType(
    {
        **_COMMON,
        **dict.fromkeys(("max_completion_tokens", "top_logprobs"), spelling.integer),
        **dict.fromkeys(("add_generation_prompt", "continue_final_message", "parallel_tool_calls"), spelling.boolean),
        "messages": spelling.messages,
        "logprobs": spelling.switch_for_logprobs,
        "tools": spelling.tools,
        "chat_template_kwargs": spelling.template_variables,
        **dict.fromkeys(("tool_choice", "chat_template")),
    }
)
# Either kind may leave these empty, as one table can hold both. `prompt` is not among them: any text is a prompt.
_CELLS = frozenset(name for name, reader in _CHAT.items() if reader)
_TEMPLATE = ("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "cache_salt")
# Fields that we lack, each with the value that asks for nothing.
_NEUTRAL: Mapping[str, object] = MappingProxyType(
    {
        **dict.fromkeys(("stream", "echo", "use_beam_search"), False),
        **dict.fromkeys(("best_of", "length_penalty"), 1),
        "suffix": "",
        "modalities": ["text"],
        "bad_words": [],
    }
)
_CONSTRAINTS = ("json", "json_object", "regex", "choice")


class Reading(NamedTuple):
    """How the answer is to be read. It outlives the body, whose text and images can be large."""

    is_chat: bool
    top_logprobs: int
    constrained: bool
    tools: list[dict[str, Any]]
    """Those that the model may call."""
    parallel_tool_calls: bool


class Body(NamedTuple):
    model: object
    settings: dict[str, Any]
    """The keywords of `SamplingParams` that the body sets. The defaults of the others depend on the model."""
    prompts: list[Any]
    """A chat has one: its messages."""
    chat_options: dict[str, Any]
    reading: Reading


def read_body(fields: Mapping[str, Any], *, is_chat: bool) -> Body:
    """Raises ValueError with the first fault, which names its field."""
    known, fields = _CHAT if is_chat else _COMPLETIONS, spelling.without_gaps(fields, _CELLS)
    for name, value in fields.items():
        if name == "reasoning_effort":
            raise ValueError("reasoning_effort is not supported. Set enable_thinking in chat_template_kwargs.")
        if reader := known.get(name):
            fields[name] = reader(name, value)
        if name not in known or (name in _NEUTRAL and fields[name] != _NEUTRAL[name]):
            raise unsupported("chat field" if is_chat else "completions field", name[:100], known.keys() - _NEUTRAL)
    if (required := "messages" if is_chat else "prompt") not in fields:
        raise ValueError(f"The body has no {required}.")
    settings = {name: value for name, value in fields.items() if name in SamplingParams.__dataclass_fields__}
    settings |= {"structured_outputs": _constraint(fields)} | (_chat_settings(fields) if is_chat else {})
    settings = spelling.present(settings)
    # With no limit of tokens where the body has none, as the model's default may leave room for `min_tokens`.
    keywords: dict[str, Any] = {"max_tokens": None, **settings}
    params = SamplingParams(**keywords)
    tools, constrained = _tools(fields), params.structured_outputs is not None
    if tools and constrained:
        raise ValueError("tools cannot be called under response_format or structured_outputs. Leave one of them out.")
    reading = Reading(is_chat, params.logprobs or 0, constrained, tools, fields.get("parallel_tool_calls", True))
    prompts = [fields["messages"]] if is_chat else _prompts(fields, params.n)
    return Body(fields.get("model"), settings, prompts, {k: fields[k] for k in _TEMPLATE if k in fields}, reading)


def _chat_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that a chat names in its own way."""
    top_logprobs = integer("top_logprobs", fields.get("top_logprobs", 0), 0)
    if top_logprobs and not fields.get("logprobs"):
        raise ValueError("top_logprobs needs logprobs to be true.")
    settings = {"logprobs": top_logprobs if fields.get("logprobs") else None}
    if "max_completion_tokens" in fields:
        settings["max_tokens"] = integer("max_completion_tokens", fields["max_completion_tokens"], 1)
    return settings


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


def _prompts(fields: dict[str, Any], n: int) -> list[dict[str, Any]]:
    prompts, salt = fields["prompt"], fields.get("cache_salt")
    if len(prompts) * n > MAX_COMPLETIONS:
        raise ValueError(f"A line's prompts times n may be {MAX_COMPLETIONS} at most. Spread them over more lines.")
    return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each, "cache_salt": salt} for each in prompts]


def _constraint(fields: dict[str, Any]) -> StructuredOutputsParams | None:
    from_format = _response_format(fields.get("response_format", {"type": "text"}))
    given = fields.get("structured_outputs", {})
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

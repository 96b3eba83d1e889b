"""Reads the arguments that `LLM`, `AsyncLLM` and the client have in common, such as one prompt or many."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from typing import Any

from hybridlm.inputs.validation import describe, unsupported
from hybridlm.sampling_params import SamplingParams

type Conversation = Sequence[Mapping[str, Any]]
type ParamsPerPrompt = SamplingParams | Sequence[SamplingParams] | None
CHAT_KEYWORDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "cache_salt"),
)


def as_prompts(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    return [prompts] if is_one else list(prompts)


def as_conversations(messages: Any) -> list[Any]:
    is_many = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
    return list(messages) if is_many else [messages]


def as_candidates(candidates: Any) -> Iterable[Any]:
    if isinstance(candidates, str | bytes | Mapping | Set) or not isinstance(candidates, Iterable):
        raise ValueError(f"candidates must be a list of texts or of lists of token ids, not {describe(candidates)}.")
    return candidates


def as_request_ids(request_id: str | Iterable[str]) -> Iterable[str]:
    return list(request_id) if isinstance(request_id, Iterable) and not isinstance(request_id, str) else [request_id]


def check_request_id(request_id: object, in_use: Container[str]) -> None:
    if not isinstance(request_id, str):
        raise ValueError(f"request_id must be a string, got a {type(request_id).__name__}.")
    if request_id in in_use:
        raise ValueError(f"The request_id {request_id!r} belongs to an unfinished request.")


def chat_options(prompt: object, tools: object, chat_template_kwargs: object) -> dict[str, Any]:
    """Empty if `prompt` is no conversation."""
    if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
        if prompt and isinstance(prompt[0], str | int):
            raise ValueError("Give one prompt or one list of messages. Token ids go in {'prompt_token_ids': [...]}.")
        return {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    if tools is not None or chat_template_kwargs is not None:
        raise ValueError("tools and chat_template_kwargs apply to a conversation, not to a prompt.")
    return {}


def refuse_arguments(others: Mapping[str, object], known: Iterable[str]) -> None:
    """Those of vLLM that we lack, such as `lora_request`, may be None."""
    for name, value in others.items():
        if value is not None:
            raise unsupported("argument", name, known)


def build_each[Built](
    inputs: list[Any], params: ParamsPerPrompt, build: Callable[..., Built], kind: str = "Prompt"
) -> list[Built]:
    """`build` takes an input and its settings. Its errors gain the input's index."""
    all_params = params if isinstance(params, list | tuple) else [params] * len(inputs)
    if len(all_params) != len(inputs):
        raise ValueError(f"Got {len(all_params)} sampling_params for {len(inputs)} prompts. Give one, or one for each.")
    built = []
    for index, arguments in enumerate(zip(inputs, all_params, strict=True)):
        try:
            built.append(build(*arguments))
        except ValueError as error:
            if len(inputs) == 1:
                raise
            raise ValueError(f"{kind} {index}: {error}") from error
    return built

"""`generate` and `chat` take one input or many, and one `SamplingParams` or one for each. `score` takes many."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from hybridlm.inputs.validation import describe
from hybridlm.sampling_params import SamplingParams

type Conversation = Sequence[Mapping[str, Any]]
type ParamsPerPrompt = SamplingParams | Sequence[SamplingParams] | None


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


def build_each[Built](inputs: list[Any], params: ParamsPerPrompt, build: Callable[..., Built]) -> list[Built]:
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
            raise ValueError(f"Prompt {index}: {error}") from error
    return built

"""How a request draws its tokens and when it ends."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hybridlm.inputs.validation import boolean, integer, number, unsupported
from hybridlm.structured_outputs import StructuredOutputsParams

MAX_COMPLETIONS = 4096
# Each stop string is looked for at each token, on the thread that all requests wait for.
MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 1 << 20


@dataclass(kw_only=True)
class SamplingParams:
    """The names, defaults and meanings are vLLM's. docs/python.md lists them with their ranges."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_start: int = 0
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __new__(cls, **settings: Any) -> Self:
        """A setting of another engine is bad input like any other, so it gets a ValueError."""
        if "guided_decoding" in settings:
            raise ValueError("guided_decoding is not supported. Use structured_outputs=StructuredOutputsParams(...).")
        for name in settings.keys() - cls.__dataclass_fields__.keys():
            raise unsupported("sampling setting", name, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.n = integer("n", self.n, 1, MAX_COMPLETIONS)
        if self.max_tokens is not None:
            self.max_tokens = integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        self.temperature = number("temperature", self.temperature, at_least=0)
        self.top_p = number("top_p", self.top_p, above=0, at_most=1)
        self.top_k = integer("top_k", self.top_k, -1)
        self.min_p = number("min_p", self.min_p, at_least=0, at_most=1)
        if self.seed is not None:
            seed = integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        self.presence_penalty = number("presence_penalty", self.presence_penalty, at_least=-2, at_most=2)
        self.frequency_penalty = number("frequency_penalty", self.frequency_penalty, at_least=-2, at_most=2)
        self.repetition_penalty = number("repetition_penalty", self.repetition_penalty, above=0)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        self.stop = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must hold non-empty strings, got {reprlib.repr(self.stop)}.")
        if len(self.stop) > MAX_STOP_STRINGS or sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise ValueError(
                f"stop may hold {MAX_STOP_STRINGS:,} strings and {MAX_STOP_CHARACTERS:,} characters at most."
            )
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids must hold at least one token. None allows all.")
        if self.logprobs is not None:
            self.logprobs = integer("logprobs", self.logprobs, 0)
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            boolean(name, getattr(self, name))
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = integer("prompt_logprobs", self.prompt_logprobs, 0)
        self.prompt_logprob_start = integer("prompt_logprob_start", self.prompt_logprob_start, 0)
        if self.prompt_logprob_start and self.prompt_logprobs is None:
            raise ValueError("prompt_logprob_start needs prompt_logprobs to be set.")
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                given = reprlib.repr(self.structured_outputs)
                raise ValueError(f"structured_outputs must be a StructuredOutputsParams, got {given}.")
            if self.stop:
                raise ValueError("stop strings are not supported with structured_outputs: they could cut it short.")
            self.structured_outputs = replace(self.structured_outputs)

    def clone(self) -> Self:
        """A copy that shares nothing with this one. Its values are checked again."""
        return replace(self)


def _as_list(name: str, values: object) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise ValueError(f"{name} must be a list, got {reprlib.repr(values)}.")
    return list(values)


def _token_ids(name: str, values: object) -> list[int]:
    return [integer(f"Each of {name}", token, 0) for token in _as_list(name, values)]


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, got {reprlib.repr(biases)}.")
    result = {}
    for token, bias in biases.items():
        token = int(token) if isinstance(token, str) and token.isdecimal() else token  # JSON has string keys only
        result[integer("Each token id in logit_bias", token, 0)] = number("Each value in logit_bias", bias)
    return result

"""Turns a body into the engine's requests."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from hybridlm import SamplingParams
from hybridlm.engine import Request, RequestFactory
from serving.openai.body import Body

MAX_PROMPT_LOGPROBS = 8_000_000
"""In one row, which is put together in memory. A prompt of 262,144 tokens fits, with 20 alternatives to each."""


@dataclass(frozen=True)
class RequestBuilder:
    factory: RequestFactory
    sampling_defaults: Mapping[str, Any]
    seed: int
    minus_one_is_a_seed: bool

    def build(self, body: Body, custom_id: str) -> list[Request]:
        params = self._params(body)
        build: Callable[..., Request] = self.factory.from_prompt
        if body.reading.is_chat:
            build = partial(self.factory.from_chat, tools=body.reading.tools or None, **body.chat_options)
        requests = [
            build(prompt, params, custom_id, seed=self._seed(params, custom_id, index))
            for index, prompt in enumerate(body.prompts)
        ]
        count = sum(map(num_prompt_logprobs, requests)) * (1 if body.reading.is_chat else params.n)
        if count > MAX_PROMPT_LOGPROBS:
            raise ValueError(
                f"Its row would hold {count:,} prompt log-probabilities, of at most {MAX_PROMPT_LOGPROBS:,}. "
                "Lower prompt_logprobs or n, raise prompt_logprob_start, or spread the prompts over more lines."
            )
        return requests

    def _params(self, body: Body) -> SamplingParams:
        unlimited = {"max_tokens": None} if body.reading.is_chat else {}
        settings: dict[str, Any] = {**unlimited, **self.sampling_defaults, **body.settings}
        if self.minus_one_is_a_seed and settings.get("seed") == -1:
            settings["seed"] %= 2**64
        return SamplingParams(**settings)

    def _seed(self, params: SamplingParams, custom_id: str, index: int) -> int:
        """The engine would seed requests in their order of arrival, which a resume changes."""
        if params.seed is not None:
            return params.seed
        return int.from_bytes(hashlib.sha256(f"{self.seed} {index} {custom_id}".encode()).digest()[:8])


def num_prompt_logprobs(request: Request) -> int:
    """At most, over all tokens of the prompt."""
    params = request.params
    if params.prompt_logprobs is None:
        return 0
    return max(0, len(request.prompt.token_ids) - params.prompt_logprob_start) * (params.prompt_logprobs + 1)

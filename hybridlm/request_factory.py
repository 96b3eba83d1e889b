"""Checks what a caller hands in and makes requests of it. Nothing here touches the running loop."""

import itertools
import random
from collections.abc import Mapping
from typing import Any

from hybridlm.inputs import Prompt, PromptEncoder, TokenizedPrompt
from hybridlm.request import Request, RequestRules
from hybridlm.sampling_params import SamplingParams


class RequestFactory:
    def __init__(
        self, rules: RequestRules, marker: str | None, seed: int, *, find_boundary: bool, allow_image_paths: bool = True
    ) -> None:
        self._rules = rules
        self._encoder = PromptEncoder(
            rules.tokenizer,
            vocab_size=rules.vocab_size,
            max_prompt_tokens=rules.max_model_len - 1,
            marker=marker,
            find_boundary=find_boundary,
            images=rules.images,
            allow_image_paths=allow_image_paths,
        )
        self._seeds = random.Random(seed)
        self._ids = itertools.count()

    def from_prompt(self, prompt: Prompt, params: SamplingParams | None, request_id: str | None = None) -> Request:
        params = self._rules.checked(params)
        tokenized = self._encoder.encode(prompt)
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        return self._build(request_id, text, tokenized, params)

    def from_chat(
        self, messages: Any, params: SamplingParams | None, request_id: str | None = None, **template_options: Any
    ) -> Request:
        params = self._rules.checked(params)
        return self._build(request_id, None, self._encoder.encode_chat(messages, **template_options), params)

    def _build(
        self, request_id: str | None, text: str | None, prompt: TokenizedPrompt, params: SamplingParams
    ) -> Request:
        request_id = str(next(self._ids)) if request_id is None else request_id
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        return Request(request_id, text, prompt, params, seed, self._rules)

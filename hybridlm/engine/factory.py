"""Checks what a caller hands in and makes requests of it. Nothing here touches the running loop."""

import copy
import itertools
import random
from collections.abc import Mapping
from typing import Any, Self

from hybridlm.engine.arguments import as_candidates
from hybridlm.engine.constraints.matching import GrammarCompiler
from hybridlm.engine.request import Request, RequestRules
from hybridlm.engine.scoring import ScoreRequest
from hybridlm.inputs import Prompt, PromptEncoder, TokenizedPrompt
from hybridlm.inputs.budget import Budget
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
        self._grammars = GrammarCompiler(rules.tokenizer, rules.vocab_size, rules.eos_token_ids)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()
        self._budget = Budget()

    def within(self, budget: Budget) -> Self:
        """The same factory, whose methods raise `Interrupted` once `budget` is cancelled or used up."""
        factory = copy.copy(self)
        factory._budget = budget
        return factory

    def from_prompt(
        self, prompt: Prompt, params: SamplingParams | None, request_id: str | None = None, *, seed: int | None = None
    ) -> Request:
        """`seed` takes the place of the one in `params`, so that prompts with a seed each can share that object."""
        params = self._rules.checked(params)
        tokenized = self._encoder.encode(prompt, self._budget)
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        return self._build(request_id, text, tokenized, params, seed)

    def from_chat(
        self, messages: Any, params: SamplingParams | None, request_id: str | None = None, **template_options: Any
    ) -> Request:
        params = self._rules.checked(params)
        if params.structured_outputs is not None:
            template_options = _without_thinking(template_options)
        return self._build(
            request_id, None, self._encoder.encode_chat(messages, budget=self._budget, **template_options), params
        )

    def score_prompt(self, prompt: Prompt, candidates: Any, request_id: str | None = None) -> ScoreRequest:
        return self._build_score(request_id, self._encoder.encode(prompt, self._budget), candidates)

    def score_chat(
        self, messages: Any, candidates: Any, request_id: str | None = None, **template_options: Any
    ) -> ScoreRequest:
        prompt = self._encoder.encode_chat(messages, budget=self._budget, **_without_thinking(template_options))
        return self._build_score(request_id, prompt, candidates)

    def _build(
        self,
        request_id: str | None,
        text: str | None,
        prompt: TokenizedPrompt,
        params: SamplingParams,
        seed: int | None = None,
    ) -> Request:
        form = params.structured_outputs
        grammar = None if form is None else self._grammars.compile(form, self._budget)
        if seed is None:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        return Request(self._id(request_id), text, prompt, params, seed, self._rules, grammar)

    def _build_score(self, request_id: str | None, prompt: TokenizedPrompt, candidates: Any) -> ScoreRequest:
        room, encoded = self._rules.max_model_len - len(prompt.token_ids), []
        for index, candidate in enumerate(as_candidates(candidates)):
            self._budget.spend()
            try:
                encoded.append(self._encoder.encode_candidate(candidate, room))
            except ValueError as error:
                raise ValueError(f"Candidate {index}: {error}") from None
        return ScoreRequest(self._id(request_id), prompt, encoded, share_prefixes=self._rules.share_prefixes)

    def _id(self, request_id: str | None) -> str:
        return str(next(self._ids)) if request_id is None else request_id


def _without_thinking(template_options: dict[str, Any]) -> dict[str, Any]:
    """Unless asked for. A constraint or a candidate holds from the first token, which would be in the thought."""
    variables = template_options.get("chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        return template_options  # the encoder says what is wrong
    return template_options | {"chat_template_kwargs": {"enable_thinking": False, **(variables or {})}}

"""Turns a body into the engine's requests."""

import math
from collections.abc import Mapping
from typing import Any

from hybridlm import SamplingParams
from hybridlm.engine import ModelInfo, RefusedConstraint, Request, RequestFactory
from serving.jobs.feeder import num_prompt_logprobs
from serving.openai.body import Body
from serving.openai.chats import for_template

_ABOUT_TOOLS = ("Calls to ", "The list of tools ")


class RequestBuilder:
    """For one body. Its requests share one set of sampling settings."""

    def __init__(
        self, body: Body, model: ModelInfo, defaults: Mapping[str, Any], max_prompt_entries: float = math.inf
    ) -> None:
        """`defaults` are the keywords of `SamplingParams` for what the body leaves out.

        A reply is put together in memory, so `max_prompt_entries` bounds the log-probabilities and tokens of prompts
        that it repeats.
        """
        settings: dict[str, Any] = {"max_tokens": None, **defaults, **body.settings}
        self.params = SamplingParams(**settings)
        if body.reading.is_chat and (top := self.params.logprobs or 0) > model.max_logprobs:
            raise ValueError(f"top_logprobs={top} is above the option max_logprobs={model.max_logprobs}.")
        if body.reading.echo and model.tokenizer is None:
            raise ValueError("echo needs a tokenizer, and the model's folder has none. Use prompt_logprobs.")
        self._body = body
        self._chat_options = for_template(body.chat_options, model)
        self._max_entries = max_prompt_entries
        self._entries_before = [0] * (len(body.prompts) + 1)

    def build(self, place: int, factory: RequestFactory, request_id: str, seed: int | None = None) -> Request:
        """The request of the prompt at `place`. Call it in order. A place may be built again."""
        prompt, params = self._body.prompts[place], self.params
        try:
            if self._body.reading.is_chat:
                request, copies = factory.from_chat(prompt, params, request_id, seed=seed, **self._chat_options), 1
            else:
                request, copies = factory.from_prompt(prompt, params, request_id, seed=seed), params.n
        except RefusedConstraint as error:
            field = None if str(error).startswith(_ABOUT_TOOLS) else self._body.constraint_field
            raise ValueError(f"{field or 'tools'}: {error}") from None
        repeats = len(request.prompt.token_ids) if self._body.reading.echo or self._body.reading.token_ids else 0
        count = self._entries_before[place] + copies * max(num_prompt_logprobs(request), repeats)
        self._entries_before[place + 1] = count
        if count > self._max_entries:
            raise ValueError(
                f"The reply would hold at least {count:,} prompt log-probabilities or echoed tokens, of at most "
                f"{self._max_entries:,}. Lower prompt_logprobs, logprobs or n, or send fewer prompts at once."
            )
        return request

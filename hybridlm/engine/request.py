"""A request as its caller sees it: completions that grow token by token, and the rules that end them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from hybridlm.engine.constraints.matching import Constraint, ConstraintError, Grammar
from hybridlm.engine.detokenizer import Detokenizer, Vocabulary
from hybridlm.engine.job import Job, Strand
from hybridlm.engine.prompt_scores import PromptScores
from hybridlm.inputs import TokenizedPrompt, Tokenizer
from hybridlm.inputs.images import NO_TOWER, ImageSettings, NoImages
from hybridlm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput, ranked_entry
from hybridlm.runner.row_settings import Sampling
from hybridlm.runner.token_rules import TokenRules
from hybridlm.sampling_params import SamplingParams
from hybridlm.scheduler import Query


@dataclass(frozen=True)
class RequestRules:
    """What is the same for all requests of an engine."""

    tokenizer: Tokenizer | None
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_model_len: int
    max_logprobs: int
    share_prefixes: bool
    token_text: Callable[[int], str | None]
    images: ImageSettings | NoImages = NO_TOWER
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `SamplingParams` that the model's generation_config.json sets."""
    # Both by the id of a `SamplingParams`, so that the many requests which are given one object share what it holds.
    _copies: WeakValueDictionary[int, SamplingParams] = field(default_factory=WeakValueDictionary, init=False)
    _token_rules: WeakValueDictionary[int, TokenRules] = field(default_factory=WeakValueDictionary, init=False)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return None if self.tokenizer is None else Vocabulary(self.tokenizer)

    def checked(self, params: SamplingParams | None) -> SamplingParams:
        """A private copy of `params`, which must not be changed, after the checks that depend on the model."""
        if params is None:
            return SamplingParams(**self.sampling_defaults)
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams, got a {type(params).__name__}.")
        if (copy := self._copies.get(id(params))) is None or not _equal(copy, params):
            copy = self._copies[id(params)] = self._check(params.clone())
        return copy

    def token_rules(self, params: SamplingParams) -> TokenRules:
        """For a result of `checked`. The rules keep it alive, so its id is not reused while they are listed."""
        if (rules := self._token_rules.get(id(params))) is None:
            rules = self._token_rules[id(params)] = TokenRules(params, self.eos_token_ids, self.vocab_size)
        return rules

    def _check(self, params: SamplingParams) -> SamplingParams:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if (token := max(getattr(params, name) or [0])) >= self.vocab_size:
                raise ValueError(f"Token id {token} in {name} is outside the vocabulary of {self.vocab_size} tokens.")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise ValueError(f"{name}={count} is above the option max_logprobs={self.max_logprobs}.")
        allowed = None if params.structured_outputs else params.allowed_token_ids  # there a stop token can be text
        if allowed and params.min_tokens and self.token_rules(params).end_token_ids.issuperset(allowed):
            raise ValueError("min_tokens cannot be met: each of allowed_token_ids ends the answer.")
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and the model's folder has none. Use stop_token_ids.")
        return params


def _equal(checked: SamplingParams, given: SamplingParams) -> bool:
    """A caller may have assigned anything to a field since."""
    return all(
        type(value) is type(other := getattr(given, name)) and value == other for name, value in vars(checked).items()
    )


class Request(Job):
    def __init__(
        self,
        request_id: str,
        text: str | None,
        prompt: TokenizedPrompt,
        params: SamplingParams,
        seed: int,
        rules: RequestRules,
        grammar: Grammar | None = None,
    ) -> None:
        super().__init__(request_id, prompt, share_prefixes=rules.share_prefixes)
        self.text = text
        self.params = params
        self.rules = rules
        self.token_rules = rules.token_rules(params)
        self.prompt_scores = None
        self.open_queries: list[Query] = []
        if (top := params.prompt_logprobs) is not None:
            self.prompt_scores = PromptScores(prompt.token_ids, params.prompt_logprob_start, top, rules.token_text)
            self.open_queries += self.prompt_scores.queries
        self.strands = self.completions = [Completion(self, index, seed, grammar) for index in range(params.n)]
        self.num_unfinished = params.n

    @property
    def num_generated(self) -> int:
        return sum(each.num_generated for each in self.completions)

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        return self.prompt_scores.entries if self.prompt_scores and self.has_results else None

    def output(self) -> RequestOutput:
        """The request as it stands. Later tokens do not change what is returned."""
        outputs = [completion.output() for completion in self.completions]
        token_ids, cached = self.prompt.token_ids, self.num_cached_tokens
        return RequestOutput(
            self.request_id, self.text, token_ids, outputs, self.finished, cached, self.prompt_logprobs
        )


class Completion(Strand):
    job: Request

    def __init__(self, request: Request, index: int, seed: int, grammar: Grammar | None) -> None:
        prompt, params, rules = request.prompt, request.params, request.rules
        max_length = min(len(prompt.token_ids) + (params.max_tokens or rules.max_model_len), rules.max_model_len)
        queries = request.open_queries
        super().__init__(request.new_sequence(max_length=max_length, has_siblings=params.n > 1, queries=queries))
        high, low = np.random.SeedSequence(seed % 2**64, spawn_key=[index]).generate_state(2).tolist()
        end_token_ids = request.token_rules.end_token_ids
        self.sampling = Sampling(request.token_rules, (high, low), prompt.token_ids)
        self.constraint = None if grammar is None else Constraint(grammar, end_token_ids, params.min_tokens)
        self._index = index
        self._stop_reason: int | str | None = None
        self._cumulative_logprob = 0.0
        self.logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self._detokenizer = None
        self._prompt_length = len(prompt.token_ids)
        self._end_token_ids = end_token_ids
        self._quiet_below = 0
        """Below this length, only an end token needs a look. The text of the others is made when it is read."""
        self._detokenized = self._prompt_length
        if rules.vocabulary is not None:
            self._detokenizer = Detokenizer(
                rules.vocabulary,
                stop=params.stop or (),
                skip_special_tokens=params.skip_special_tokens,
                include_stop_str_in_output=params.include_stop_str_in_output,
                after_text=True,
            )

    @property
    def num_generated(self) -> int:
        return len(self.sequence.tokens) - self._prompt_length

    def allowed_tokens(self) -> NDArray[np.uint32]:
        """The mask for the next token of a completion that has a constraint."""
        assert self.constraint is not None
        mask = self.constraint.allowed_tokens()
        if self.job.params.allowed_token_ids and not (mask & self.job.token_rules.allowed_mask).any():
            raise ConstraintError("none of allowed_token_ids can continue the text")
        return mask

    def record_ranking(self, logprob: float, rank: int, ranking: Iterable[tuple[int, float]]) -> None:
        """Of the token that was just added to the sequence. `ranking` starts with the most likely token."""
        assert self.logprobs is not None
        token, others = self.sequence.tokens[-1], self.job.params.logprobs or 0
        likeliest = list(ranking)
        likeliest = likeliest[: others + (token in dict(likeliest[:others]))]
        self.logprobs.append(ranked_entry(token, logprob, rank, likeliest, self.job.rules.token_text))

    def advance(self, token: int, logprob: float) -> None:
        """Take in the token that was just added to the sequence."""
        self._cumulative_logprob += logprob
        if len(self.sequence.tokens) >= self._quiet_below or token in self._end_token_ids:
            self._examine(token)

    def _examine(self, token: int) -> None:
        params, tokens, constraint = self.job.params, self.sequence.tokens, self.constraint
        self.job.has_results = True
        if constraint is None and not params.stop:
            self._quiet_below = self.sequence.max_length
        self._detokenize(len(tokens) - 1)
        self._detokenized = len(tokens)

        is_end_token = token in self._end_token_ids if constraint is None else constraint.ends_with(token)
        shown = not is_end_token or (params.include_stop_str_in_output and constraint is None)
        if self._detokenizer is not None:
            may_stop = len(tokens) - self._prompt_length > params.min_tokens
            self._stop_reason = self._detokenizer.append(token, may_stop=may_stop, shown=shown)
        if is_end_token and token in self.job.token_rules.stop_token_ids:
            self._stop_reason = token
        if is_end_token or self._stop_reason is not None or (constraint is not None and constraint.complete):
            self.finish("stop")
        elif len(tokens) >= self.sequence.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        super().finish(reason)
        self.constraint = None
        if self._detokenizer is not None:
            self._detokenize(len(self.sequence.tokens))
            self._detokenizer.finish()

    def release(self) -> None:
        """Keep only the answer, as the request may wait for thousands of other completions."""
        self.sequence.tokens = self.sequence.tokens[self._prompt_length :]
        self._prompt_length, self._detokenized = 0, len(self.sequence.tokens)

    def _detokenize(self, length: int) -> None:
        if self._detokenizer is not None and self._detokenized < length:
            self._detokenizer.extend(self.sequence.tokens[self._detokenized : length])
            self._detokenized = length

    def output(self, skip_tokens: int = 0, skip_characters: int = 0) -> CompletionOutput:
        self._detokenize(len(self.sequence.tokens))
        text = "" if self._detokenizer is None else self._detokenizer.text[skip_characters:]
        token_ids = self.sequence.tokens[self._prompt_length + skip_tokens :]
        logprobs = None if self.logprobs is None else self.logprobs[skip_tokens:]
        return CompletionOutput(
            self._index, text, token_ids, self._cumulative_logprob, logprobs, self.finish_reason, self._stop_reason
        )

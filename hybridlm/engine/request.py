"""A request: a prompt, the sequences that run for it, and the rules that end them."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridlm.engine.constraints.matching import Constraint, ConstraintError, Grammar
from hybridlm.engine.detokenizer import Detokenizer
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.scoring import CandidateTrie, PromptScores
from hybridlm.inputs import TokenizedPrompt
from hybridlm.outputs import CandidateScore, CompletionOutput, FinishReason, Logprob, ranked_entry
from hybridlm.runner.row_settings import Sampling, TokenRules
from hybridlm.scheduler import Sequence
from hybridlm.scheduler.image_layout import cache_keys


class Request:
    """It has a sequence for each completion or, if it scores `candidates`, for each branch of their trie.

    Once it is submitted, callers learn of its progress from deltas.
    """

    def __init__(
        self,
        request_id: str,
        prompt: TokenizedPrompt,
        rules: TokenRules,
        model: ModelInfo,
        *,
        text: str | None = None,
        seed: int = 0,
        grammar: Grammar | None = None,
        candidates: CandidateTrie | None = None,
    ) -> None:
        self.request_id = request_id
        self.text = text
        self.prompt = prompt
        self.params = params = rules.params
        self.candidates = candidates
        self.end_token_ids = rules.end_token_ids
        self.streams = False
        """Whether each step reports its new tokens. If not, a completion is reported once, when it ends."""
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None
        """When the first of its sequences left the queue."""
        self.has_results = False
        self.num_cached_tokens = 0
        """0 until it has results: before that, a token that was not computed may still be."""
        self._rules, self._model, self._seed = rules, model, seed
        self._computed = np.zeros(len(prompt.token_ids), bool)
        self._prompt_scores = None
        if (top := params.prompt_logprobs) is not None:
            self._prompt_scores = PromptScores(prompt.token_ids, params.prompt_logprob_start, top, model.token_text)

        length = len(prompt.token_ids)
        max_length = min(length + (params.max_tokens or model.max_model_len), model.max_model_len)
        self.sequences = self._new_sequences(max_length)
        self.num_unfinished = len(self.sequences)
        self.constraints: dict[Sequence, Constraint] = {}
        if grammar is not None:
            self.constraints = {
                each: Constraint(grammar, self.end_token_ids, params.min_tokens) for each in self.sequences
            }
        self._detokenizers: dict[Sequence, Detokenizer] = {}  # of the sequences that have begun

    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        return self._prompt_scores.entries if self._prompt_scores and self.has_results else None

    def scores(self) -> list[CandidateScore]:
        """Of a finished request that has candidates."""
        assert self.candidates is not None
        if (end := self.end_of_scoring()) == "abort":
            raise RuntimeError("The request was aborted before its candidates were scored.")
        if end == "error":
            raise RuntimeError("The candidates were not scored: the model's logits are not finite, or a step failed.")
        return self.candidates.scores()

    def count_cached_tokens(self) -> int:
        """Call it when there are results. Returns by how much `num_cached_tokens` has changed."""
        before, self.has_results = self.num_cached_tokens, True
        self.num_cached_tokens = len(self._computed) - int(np.count_nonzero(self._computed))
        return self.num_cached_tokens - before

    def sampling(self, sequence: Sequence) -> Sampling:
        high, low = np.random.SeedSequence(self._seed % 2**64, spawn_key=[sequence.index]).generate_state(2).tolist()
        return Sampling(self._rules, (high, low), self.prompt.token_ids)

    def allowed_tokens(self, sequence: Sequence) -> NDArray[np.uint32]:
        """The mask for the next token of a sequence that has a constraint."""
        mask = self.constraints[sequence].allowed_tokens()
        if self.params.allowed_token_ids and not (mask & self._rules.allowed_mask).any():
            raise ConstraintError("none of allowed_token_ids can continue the text")
        return mask

    def ranking(self, token: int, logprob: float, rank: int, top: Iterable[tuple[int, float]]) -> dict[int, Logprob]:
        """A drawn token's entry in `logprobs`. `top` starts with the most likely token."""
        likeliest, others = list(top), self.params.logprobs or 0
        likeliest = likeliest[: others + (token in dict(likeliest[:others]))]
        return ranked_entry(token, logprob, rank, likeliest, self._model.token_text)

    def reason_to_end(self, sequence: Sequence) -> FinishReason | None:
        """Look at the token that was just added to the sequence."""
        params, tokens, constraint = self.params, sequence.tokens, self.constraints.get(sequence)
        token = tokens[-1]
        if constraint is None and not params.stop and params.logprobs is None:
            sequence.quiet_below = sequence.max_length
        is_end_token = token in self.end_token_ids if constraint is None else constraint.ends_with(token)
        sequence.hides_last_token = is_end_token and not (params.include_stop_str_in_output and constraint is None)
        if params.stop and (detokenizer := self._detokenizer(sequence)):  # other text is made by `grow`
            may_stop = len(tokens) - len(self._computed) > params.min_tokens
            sequence.stop_reason = detokenizer.append(token, may_stop=may_stop, shown=not sequence.hides_last_token)
        if is_end_token and token in self._rules.stop_token_ids:
            sequence.stop_reason = token
        if is_end_token or sequence.stop_reason is not None or (constraint is not None and constraint.complete):
            return "stop"
        return "length" if len(tokens) >= sequence.max_length else None

    def grow(
        self, output: CompletionOutput, sequence: Sequence, length: int, total: float, reason: FinishReason | None
    ) -> None:
        """Add what a completion had gained by `length`. The engine may be appending to it on another thread."""
        output.cumulative_logprob, output.finish_reason = total, reason
        if self.candidates is not None:
            return
        token_ids = sequence.tokens[sequence.reported_length : length]
        sequence.reported_length = length
        output.token_ids += token_ids
        if sequence.logprobs is not None and output.logprobs is not None:
            output.logprobs += sequence.logprobs[: len(token_ids)]
            del sequence.logprobs[: len(token_ids)]
        if detokenizer := self._detokenizers.get(sequence) or self._detokenizer(sequence):
            if self.params.stop:
                output.text += detokenizer.take(len(token_ids))
            else:
                output.text += detokenizer.decode(token_ids[:-1] if reason and sequence.hides_last_token else token_ids)
            if reason:
                output.text += self._detokenizers.pop(sequence).finish()
        if reason:  # the request may yet wait for thousands of other completions, so it keeps no copy of the prompt
            output.stop_reason, sequence.tokens = sequence.stop_reason, []

    def end_of_scoring(self) -> FinishReason:
        """Scores come all or none. A sequence that fails has the others aborted, so an error outweighs an abort."""
        reasons = {sequence.finish_reason for sequence in self.sequences}
        return "stop" if reasons <= {"length"} else "error" if "error" in reasons else "abort"

    def _new_sequences(self, max_length: int) -> list[Sequence]:
        prompt, params = self.prompt, self.params
        keys = cache_keys(prompt.token_ids, prompt.images)
        shared: dict[str, Any] = {
            "prompt_keys": np.array(keys, np.int64),
            "computed": self._computed,
            "checkpoints": prompt.checkpoints,
            "boundary": prompt.boundary,
            "cache_salt": prompt.cache_salt,
            "private": not self._model.share_prefixes,
            "images": prompt.images,
        }
        if self.candidates is not None:
            return [
                Sequence(
                    [*keys, *tokens] if tokens else keys, len(keys) + len(path), queries=path, draws=False, **shared
                )
                for tokens, path in self.candidates.branches()
            ]
        shared |= {
            "has_siblings": params.n > 1,
            "queries": [*self._prompt_scores.queries] if self._prompt_scores else [],
        }
        return [
            Sequence(keys, max_length, index=index, logprobs=None if params.logprobs is None else [], **shared)
            for index in range(params.n)
        ]

    def _detokenizer(self, sequence: Sequence) -> Detokenizer | None:
        if sequence not in self._detokenizers and self._model.vocabulary is not None:
            self._detokenizers[sequence] = Detokenizer(
                self._model.vocabulary,
                stop=self.params.stop or (),
                skip_special_tokens=self.params.skip_special_tokens,
                include_stop_str_in_output=self.params.include_stop_str_in_output,
            )
        return self._detokenizers.get(sequence)

"""A request: a prompt, the sequences that run for it, and the rules that end them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from hybridlm.decisions.answers import Decision, DecisionUsage, InputTokensDetails, answer
from hybridlm.decisions.questions import Question
from hybridlm.engine.branches import Branches
from hybridlm.engine.constraints.matching import Constraint, Grammar
from hybridlm.engine.detokenizer import Detokenizer
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.reply_plan import ReplyPlan
from hybridlm.engine.scoring import CandidateTrie, PromptScores
from hybridlm.inputs import TokenizedPrompt
from hybridlm.inputs.images.prepared import PreparedImage
from hybridlm.outputs import (
    CandidateScore,
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestMetrics,
    RequestOutput,
    ranked_entry,
)
from hybridlm.runner.row_settings import Sampling, TokenRules
from hybridlm.scheduler import Sequence
from hybridlm.scheduler.image_layout import cache_keys
from hybridlm.scheduler.sequence import Cost, Miss

type Changes = dict[Sequence, Request]
"""The completions that have grown or ended. A request that scores candidates is listed once, when it ends."""


class Request:
    """It has a sequence for each completion or, if it scores `candidates`, for each branch of their tries.

    A decision has a trie for each of its `questions`, and equal questions share one.

    A caller reads it in one of two ways: whole with `output`, or piece by piece with `Deltas`.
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
        reply: ReplyPlan | None = None,
        candidates: list[CandidateTrie] | None = None,
        questions: Iterable[Question] = (),
    ) -> None:
        self.request_id = request_id
        self.text = text
        self.prompt = prompt
        self.params = params = rules.params
        self.candidates = candidates
        self.questions = list(questions)
        self.reply = reply
        """Of a chat that generates."""
        self.end_token_ids = rules.end_token_ids
        self.is_plain = grammar is None and not params.stop and params.logprobs is None
        """Only an end token or the last token of an answer needs a closer look."""
        self.streams = False
        """Whether each step reports its new tokens. If not, a completion is reported once, when it ends."""
        self.arrived_at = time.monotonic()
        self.metrics = RequestMetrics(time.time())
        """Replaced whenever it changes, so any thread may read it."""
        self.has_results = False
        self.num_cached_tokens = 0
        """0 until it has results: before that, a token that was not computed may still be."""
        self._rules, self._model, self._seed = rules, model, seed
        self._computed = np.zeros(len(prompt.token_ids), bool)
        self._miss, self._cost = Miss(), Cost()
        self._prompt_scores = None
        if (top := params.prompt_logprobs) is not None:
            self._prompt_scores = PromptScores(prompt.token_ids, params.prompt_logprob_start, top, model.token_text)

        length = len(prompt.token_ids)
        max_length = min(length + (params.max_tokens or model.max_model_len), model.max_model_len)
        self.sequences: list[Sequence] = []
        self.num_unfinished = 0
        self.branches: Branches | None = None
        if candidates is None:
            self.sequences, self.num_unfinished = self._new_completions(max_length), params.n
        else:
            self.branches = Branches(candidates, prompt, self._sequence_maker(), model.max_num_seqs)
            self.unfold()
        self.constraints: dict[Sequence, Constraint] = {}
        if grammar is not None:
            allowed = rules.allowed_mask if params.allowed_token_ids else None
            self.constraints = {
                each: Constraint(grammar, self.end_token_ids, params.min_tokens, allowed) for each in self.sequences
            }
        self._output_before: RequestOutput | None = None
        self._latest_output: RequestOutput | None = None
        self._detokenizers: defaultdict[Sequence, Detokenizer] | None = None  # of the completions under way
        if model.vocabulary is not None and candidates is None:
            markers = reply.syntax.markers if reply else ()
            self._detokenizers = defaultdict(partial(Detokenizer, model.vocabulary, params, markers))

    @property
    def images(self) -> list[PreparedImage]:
        spans = [*self.prompt.images, *(span for trie in self.candidates or () for span in trie.images)]
        return [span.image for span in spans]

    @property
    def num_branches(self) -> int:
        return self.branches.count if self.branches else 0

    @property
    def num_tree_tokens(self) -> int:
        """The distinct tokens of its prompt and its tries."""
        return len(self.prompt.token_ids) + (self.branches.num_tokens if self.branches else 0)

    @property
    def num_separate_tokens(self) -> int:
        """What a prompt for each of its tries would compute."""
        return sum(len(self.prompt.token_ids) + len(trie.stem) + trie.num_tokens for trie in self.candidates or ())

    @property
    def num_prefill_tokens(self) -> int:
        """Those that ran for it, each as often as it ran. What several requests share counts for one of them."""
        return self._cost.prefill_tokens

    def unfold(self) -> tuple[list[Sequence], list[Sequence]]:
        """As `Branches.unfold`. The new branches take the place of those in `sequences` that have their scores."""
        assert self.branches is not None
        branches, heralds = self.branches.unfold(self.num_unfinished)
        if branches:
            self.sequences = [each for each in self.sequences if each.finish_reason != "length"] + branches
            self.num_unfinished += len(branches)
        return branches, heralds

    def output(self) -> RequestOutput:
        """All of it so far, which later steps do not change. Unless it has finished, no step may run meanwhile."""
        completions = []
        for each in self.sequences:
            tokens, reason = each.answer.copy(), each.finish_reason
            if each.num_read < len(tokens) or (reason and each in (self._detokenizers or ())):
                each.text += self.read_text(each, len(tokens), reason)
            text, logprobs = each.text, None if each.logprobs is None else each.logprobs.copy()
            completions.append(
                CompletionOutput(each.index, text, tokens, each.cumulative_logprob, logprobs, reason, each.stop_reason)
            )
        ranked, ended = self.prompt_logprobs(), not self.num_unfinished
        ids, cached = self.prompt.token_ids, self.num_cached_tokens
        output = RequestOutput(self.request_id, self.text, ids, completions, ended, cached, ranked, self.metrics)
        # One old output is freed for each new one. If a caller freed all of a step's at once, their successors would
        # set off the garbage collector at every step. It usually holds the latest ones until it has the next.
        self._output_before, self._latest_output = self._latest_output, output
        return output

    def read_text(self, sequence: Sequence, length: int, reason: FinishReason | None) -> str:
        """The text that is new in an answer of `length` tokens. The engine may be appending to it on another thread."""
        start, sequence.num_read = sequence.num_read, length
        if self._detokenizers is None:
            return ""
        detokenizer = self._detokenizers[sequence]
        if self.params.stop:
            text = detokenizer.take(length - start)
        else:
            end = length - 1 if reason and sequence.hides_last_token else length
            text = detokenizer.decode(sequence.answer[start:end])
        return text + self._detokenizers.pop(sequence).finish() if reason else text

    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        return self._prompt_scores.entries if self._prompt_scores and self.has_results else None

    def scores(self) -> list[CandidateScore]:
        """Of a finished request that has candidates."""
        return [score for trie in self._scored_tries() for score in trie.scores()]

    def decision(self) -> Decision:
        """Of a finished request that has questions."""
        answers = [
            answer(question, [score.logprob for score in trie.scores()])
            for question, trie in zip(self.questions, self._scored_tries(), strict=True)
        ]
        usage = DecisionUsage(self.num_tree_tokens, InputTokensDetails(self.num_cached_tokens), self.num_tree_tokens)
        return Decision(answers, self._model.name, usage)

    def backdate(self, arrived_at: float) -> None:
        """Before it is submitted: its caller has waited since this reading of the monotonic clock."""
        self.metrics = RequestMetrics(self.metrics.arrival_time - (self.arrived_at - arrived_at))
        self.arrived_at = arrived_at

    def note_time(self, event: Literal["first_scheduled_time", "first_token_time", "finished_time"]) -> None:
        """Only the first time counts."""
        if getattr(self.metrics, event) is None:
            now: Any = self.metrics.arrival_time + (time.monotonic() - self.arrived_at)
            self.metrics = replace(self.metrics, **{event: now})

    def count_cached_tokens(self) -> int:
        """Call it when there are results. Returns by how much `num_cached_tokens` has changed."""
        before, self.has_results = self.num_cached_tokens, True
        self.num_cached_tokens = len(self._computed) - int(np.count_nonzero(self._computed))
        if self._miss.cause != self.metrics.miss_reason:
            self.metrics = replace(self.metrics, miss_reason=self._miss.cause)
        return self.num_cached_tokens - before

    def sampling(self, sequence: Sequence) -> Sampling:
        high, low = np.random.SeedSequence(self._seed % 2**64, spawn_key=[sequence.index]).generate_state(2).tolist()
        return Sampling(self._rules, (high, low), self.prompt.token_ids, sequence in self.constraints)

    def ranking(self, token: int, logprob: float, rank: int, top: Iterable[tuple[int, float]]) -> dict[int, Logprob]:
        """A drawn token's entry in `logprobs`. `top` starts with the most likely token."""
        likeliest, others = list(top), self.params.logprobs or 0
        likeliest = likeliest[: others + (token in dict(likeliest[:others]))]
        return ranked_entry(token, logprob, rank, likeliest, self._model.token_text)

    def reason_to_end(self, sequence: Sequence) -> FinishReason | None:
        """Look at the token that was just added to the sequence."""
        params, tokens, constraint = self.params, sequence.tokens, self.constraints.get(sequence)
        token = tokens[-1]
        is_end_token = token in self.end_token_ids if constraint is None else constraint.ends_with(token)
        sequence.hides_last_token = is_end_token and not (params.include_stop_str_in_output and constraint is None)
        if params.stop and self._detokenizers is not None:  # other text is made when it is read
            may_stop, shown = len(sequence.answer) > params.min_tokens, not sequence.hides_last_token
            sequence.stop_reason = self._detokenizers[sequence].append(token, may_stop=may_stop, shown=shown)
        if is_end_token and token in self._rules.stop_token_ids:
            sequence.stop_reason = token
        if is_end_token or sequence.stop_reason is not None or (constraint is not None and constraint.complete):
            return "stop"
        return "length" if len(tokens) >= sequence.max_length else None

    def end_of_scoring(self) -> FinishReason:
        """Scores come all or none. A sequence that fails has the others aborted, so an error outweighs an abort."""
        reasons = {sequence.finish_reason for sequence in self.sequences}
        return "stop" if reasons <= {"length"} else "error" if "error" in reasons else "abort"

    def _scored_tries(self) -> list[CandidateTrie]:
        assert self.candidates is not None
        what = "options" if self.questions else "candidates"
        if (end := self.end_of_scoring()) == "abort":
            raise RuntimeError(f"The request was aborted before its {what} were scored.")
        if end == "error":
            raise RuntimeError(f"The {what} were not scored: the model's logits are not finite, or a step failed.")
        return self.candidates

    def _new_completions(self, max_length: int) -> list[Sequence]:
        params, queries = self.params, [*self._prompt_scores.queries] if self._prompt_scores else []
        new = partial(self._sequence_maker(), images=self.prompt.images, has_siblings=params.n > 1, queries=queries)
        return [
            new(max_length=max_length, index=index, logprobs=None if params.logprobs is None else [])
            for index in range(params.n)
        ]

    def _sequence_maker(self) -> Callable[..., Sequence]:
        """It fills in the fields that all sequences of the request share."""
        prompt = self.prompt
        keys = cache_keys(prompt.token_ids, prompt.images)
        return partial(
            Sequence,
            keys,
            prompt_keys=np.array(keys, np.int64),
            computed=self._computed,
            miss=self._miss,
            cost=self._cost,
            checkpoints=prompt.checkpoints,
            boundary=prompt.boundary,
            cache_salt=prompt.cache_salt,
            private=not self._model.share_prefixes,
        )

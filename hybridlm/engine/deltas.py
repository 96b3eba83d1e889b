"""Answers piece by piece, for readers on other threads, and how those put the pieces together again."""

from collections.abc import Iterator
from dataclasses import dataclass

from hybridlm.engine.request import Changes, Request
from hybridlm.outputs import CompletionOutput, FinishReason
from hybridlm.scheduler import Sequence


@dataclass(slots=True)
class Delta(CompletionOutput):
    """What is new in one completion: any number of tokens, with their text and log-probabilities.

    The completion's last delta has a `finish_reason`. A request that scores candidates has one delta, without tokens.
    """

    request: Request


class Deltas:
    """How far sequences have come. The reader's thread makes the deltas of that, even while the engine goes on.

    Read them once, and before later ones. They are kept by column, as an object for each sequence would have the
    garbage collector run on the engine's thread at every step.
    """

    def __init__(self) -> None:
        self.changes: Changes = {}
        self._lengths: dict[Sequence, int] = {}
        self._totals: dict[Sequence, float] = {}
        self._ends: dict[Sequence, FinishReason] = {}

    def note(self, changes: Changes) -> None:
        """Call it before the next step. The numbers are totals, so later ones replace earlier ones."""
        self.changes |= changes
        lengths, totals = self._lengths, self._totals
        for sequence in changes:
            lengths[sequence] = len(sequence.answer)
            totals[sequence] = sequence.cumulative_logprob
            if sequence.finish_reason:
                self._ends[sequence] = sequence.finish_reason

    def __iter__(self) -> Iterator[Delta]:
        for sequence, request in self.changes.items():
            length, total = self._lengths[sequence], self._totals[sequence]
            reason = self._ends.get(sequence) if request.candidates is None else request.end_of_scoring()
            token_ids, logprobs = sequence.answer[sequence.num_read : length], None
            if sequence.logprobs is not None:
                logprobs = sequence.logprobs[: len(token_ids)]
                del sequence.logprobs[: len(token_ids)]
            text, stop_reason = request.read_text(sequence, length, reason), sequence.stop_reason if reason else None
            yield Delta(sequence.index, text, token_ids, total, logprobs, reason, stop_reason, request)


class Completions:
    """The deltas of a request's completions, joined."""

    def __init__(self, n: int, *, with_logprobs: bool) -> None:
        self.num_unfinished = n
        self.so_far = [CompletionOutput(i, "", [], 0.0, [] if with_logprobs else None, None, None) for i in range(n)]

    def add(self, delta: CompletionOutput) -> None:
        extend(self.so_far[delta.index], delta)
        if delta.finish_reason is not None:
            self.num_unfinished -= 1

    def copies(self) -> list[CompletionOutput]:
        """Later deltas do not change what is returned."""
        copies = []
        for it in self.so_far:
            token_ids, logprobs = it.token_ids.copy(), None if it.logprobs is None else it.logprobs.copy()
            total, end = it.cumulative_logprob, it.finish_reason
            copies.append(CompletionOutput(it.index, it.text, token_ids, total, logprobs, end, it.stop_reason))
        return copies


def extend(head: CompletionOutput, delta: CompletionOutput) -> None:
    head.text += delta.text
    head.token_ids += delta.token_ids
    if head.logprobs is not None:
        head.logprobs += delta.logprobs or ()
    head.cumulative_logprob = delta.cumulative_logprob
    head.finish_reason, head.stop_reason = delta.finish_reason, delta.stop_reason

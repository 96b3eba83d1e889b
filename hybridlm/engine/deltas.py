"""What a step returns, and how its callers put that together again."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Self

from hybridlm.engine.request import Request
from hybridlm.outputs import CompletionOutput, FinishReason, RequestOutput
from hybridlm.scheduler import Sequence


@dataclass(slots=True)
class Delta(CompletionOutput):
    """What is new in one completion: any number of tokens, with their text and log-probabilities.

    The completion's last delta has a `finish_reason`. A request that scores candidates has one delta, without tokens.
    """

    request: Request


class Deltas:
    """How far sequences have come. The reader's thread makes the deltas of that, even while the engine goes on.

    Read them once, and before those of a later step. They are kept by column, as an object for each sequence would
    have the garbage collector run on the engine's thread at every step.
    """

    def __init__(self) -> None:
        self.requests: dict[Sequence, Request] = {}
        self.lengths: dict[Sequence, int] = {}  # these three are set together, so they have one order
        self.totals: dict[Sequence, float] = {}
        self.ends: dict[Sequence, FinishReason] = {}

    def note_end(self, sequence: Sequence, request: Request, reason: FinishReason) -> None:
        self.requests[sequence], self.lengths[sequence] = request, len(sequence.tokens)
        self.totals[sequence], self.ends[sequence] = sequence.cumulative_logprob, reason

    def update(self, later: Self, only: Container[Request] | None) -> None:
        """The numbers are totals, so later ones replace earlier ones."""
        for ours, new in zip(vars(self).values(), vars(later).values(), strict=True):
            ours |= new if only is None else {key: new[key] for key in new if later.requests[key] in only}

    def rows(self) -> Iterator[tuple[Sequence, Request, int, float]]:
        return zip(self.requests, self.requests.values(), self.lengths.values(), self.totals.values(), strict=True)

    def __iter__(self) -> Iterator[Delta]:
        for sequence, request, length, total in self.rows():
            logprobs: Any = None if request.params.logprobs is None else []
            delta = Delta(sequence.index, "", [], 0.0, logprobs, None, None, request)
            request.grow(delta, sequence, length, total, self.ends.get(sequence))
            yield delta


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


class GrowingOutput(Completions):
    def __init__(self, request: Request) -> None:
        super().__init__(request.params.n, with_logprobs=request.params.logprobs is not None)
        self.request = request

    def output(self) -> RequestOutput:
        request = self.request
        ranked = None if request.params.prompt_logprobs is None else request.prompt_logprobs()
        ids, cached = request.prompt.token_ids, request.num_cached_tokens
        return RequestOutput(
            request.request_id, request.text, ids, self.copies(), not self.num_unfinished, cached, ranked
        )


def extend(head: CompletionOutput, delta: CompletionOutput) -> None:
    head.text += delta.text
    head.token_ids += delta.token_ids
    if head.logprobs is not None:
        head.logprobs += delta.logprobs or ()
    head.cumulative_logprob = delta.cumulative_logprob
    head.finish_reason, head.stop_reason = delta.finish_reason, delta.stop_reason

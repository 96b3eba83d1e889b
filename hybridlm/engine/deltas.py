"""What a step returns, and how its callers put that together again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hybridlm.outputs import CompletionOutput, FinishReason, RequestOutput

if TYPE_CHECKING:
    from hybridlm.engine.request import Request

type Progress = dict[Any, tuple[Request, int, float, FinishReason | None]]
"""By sequence: its request, length, cumulative log-probability and end. A request that scores is its own key.

These are totals, so the progress of a later step replaces that of an earlier one.
"""


@dataclass(slots=True)
class Delta(CompletionOutput):
    """What is new in one completion: any number of tokens, with their text and log-probabilities.

    The completion's last delta has a `finish_reason`. A request that scores candidates has one delta, without tokens.
    """

    request: "Request"


@dataclass(slots=True)
class Deltas:
    """Each delta is made as it is read, so the reader's thread does that work, even while the engine goes on.

    Read them once, and before those of a later step.
    """

    progress: Progress

    def __iter__(self) -> Iterator[Delta]:
        for sequence, (request, length, total, reason) in self.progress.items():
            yield request.take_delta(sequence, length, total, reason)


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
        return [
            CompletionOutput(
                each.index,
                each.text,
                each.token_ids.copy(),
                each.cumulative_logprob,
                None if each.logprobs is None else each.logprobs.copy(),
                each.finish_reason,
                each.stop_reason,
            )
            for each in self.so_far
        ]


class GrowingOutput(Completions):
    def __init__(self, request: "Request") -> None:
        super().__init__(request.params.n, with_logprobs=request.params.logprobs is not None)
        self.request = request

    def output(self) -> RequestOutput:
        request, finished = self.request, not self.num_unfinished
        ids, cached, ranked = request.prompt.token_ids, request.num_cached_tokens, request.prompt_logprobs()
        return RequestOutput(request.request_id, request.text, ids, self.copies(), finished, cached, ranked)


def extend(head: CompletionOutput, delta: CompletionOutput) -> None:
    head.text += delta.text
    head.token_ids += delta.token_ids
    if head.logprobs is not None:
        head.logprobs += delta.logprobs or ()
    head.cumulative_logprob = delta.cumulative_logprob
    head.finish_reason, head.stop_reason = delta.finish_reason, delta.stop_reason

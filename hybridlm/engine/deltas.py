"""What a step returns, and how its callers put that together again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridlm.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from hybridlm.engine.request import Request


@dataclass(slots=True)
class Delta(CompletionOutput):
    """What is new in one completion: any number of tokens, with their text and log-probabilities.

    The completion's last delta has a `finish_reason`. A request that scores candidates has one delta, without tokens.
    The engine keeps no part of a delta, so its receiver may change it or hand it to another thread.
    """

    request: "Request"


class GrowingOutput:
    """The deltas of one request, joined."""

    def __init__(self, request: "Request") -> None:
        self.request = request
        self.num_unfinished = request.params.n
        ranked = request.params.logprobs is not None
        self._completions = [empty_completion(index, with_logprobs=ranked) for index in range(request.params.n)]

    def add(self, delta: CompletionOutput) -> None:
        extend(self._completions[delta.index], delta)
        if delta.finish_reason is not None:
            self.num_unfinished -= 1

    def output(self) -> RequestOutput:
        """The request as it stands. Later deltas do not change what is returned."""
        request = self.request
        return RequestOutput(
            request.request_id,
            request.text,
            request.prompt.token_ids,
            [copy_of(completion) for completion in self._completions],
            not self.num_unfinished,
            request.num_cached_tokens,
            request.prompt_logprobs(),
        )


def empty_completion(index: int, *, with_logprobs: bool) -> CompletionOutput:
    return CompletionOutput(index, "", [], 0.0, [] if with_logprobs else None, None, None)


def extend(head: CompletionOutput, delta: CompletionOutput) -> None:
    head.text += delta.text
    head.token_ids += delta.token_ids
    if head.logprobs is not None:
        head.logprobs += delta.logprobs or ()
    head.cumulative_logprob = delta.cumulative_logprob
    head.finish_reason = delta.finish_reason
    head.stop_reason = delta.stop_reason


def join_deltas(so_far: dict[int, CompletionOutput], deltas: Iterable[CompletionOutput]) -> None:
    """Extend the completions in `so_far`, which are keyed by index, in place."""
    for delta in deltas:
        if delta.index in so_far:
            extend(so_far[delta.index], delta)
        else:
            so_far[delta.index] = copy_of(delta)


def copy_of(output: CompletionOutput) -> CompletionOutput:
    return CompletionOutput(
        output.index,
        output.text,
        output.token_ids.copy(),
        output.cumulative_logprob,
        None if output.logprobs is None else output.logprobs.copy(),
        output.finish_reason,
        output.stop_reason,
    )

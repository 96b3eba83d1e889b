"""A stream carries each completion in pieces. Server and client join them the same way."""

from collections.abc import Iterable
from dataclasses import replace

from hybridlm import CompletionOutput


def join_deltas(so_far: dict[int, CompletionOutput], deltas: Iterable[CompletionOutput]) -> None:
    """Extend the completions in `so_far`, which are keyed by index, in place."""
    for delta in deltas:
        head = so_far.get(delta.index)
        if head is None:
            so_far[delta.index] = copy_of(delta)
            continue
        head.text += delta.text
        head.token_ids += delta.token_ids
        if head.logprobs is not None:
            head.logprobs += delta.logprobs or ()
        head.cumulative_logprob = delta.cumulative_logprob
        head.finish_reason, head.stop_reason = delta.finish_reason, delta.stop_reason


def copy_of(output: CompletionOutput) -> CompletionOutput:
    logprobs = None if output.logprobs is None else list(output.logprobs)
    return replace(output, token_ids=list(output.token_ids), logprobs=logprobs)

"""What the engine returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

type FinishReason = Literal["stop", "length", "abort", "error"]
type MissReason = Literal["new", "no_snapshot", "evicted"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """From the model's raw distribution: before bias, penalties, temperature and truncation."""

    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None


def ranked_entry(
    token: int, logprob: float, rank: int, likeliest: Iterable[tuple[int, float]], text: Callable[[int], str | None]
) -> dict[int, Logprob]:
    """`token`, then those of `likeliest`, which starts with the most likely."""
    entry = {token: Logprob(logprob, rank, text(token))}
    for place, (other, value) in enumerate(likeliest, 1):
        if other != token:
            entry[other] = Logprob(value, place, text(other))
    return entry


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    """The stop string or stop token id that ended it. None for the model's own end token."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """The times are Unix seconds, and None until they have come. Setting the clock changes no time between them."""

    arrival_time: float
    first_scheduled_time: float | None = None
    """When it left the queue."""
    first_token_time: float | None = None
    finished_time: float | None = None
    miss_reason: MissReason | None = None
    """Why the prompt's hit was no longer. None before the first token, and if it could not have been longer."""


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """The text as it was given. None for a chat and for token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    """The prompt tokens that were not computed for this request."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """If asked for, and from the first generated token on: an entry for each prompt token.

    It is None for the first token and for those before `prompt_logprob_start`.
    """
    metrics: RequestMetrics | None = field(default=None, compare=False)
    """Two outputs that differ only in these are equal."""


@dataclass(frozen=True, slots=True)
class CandidateScore:
    logprob: float
    """The sum of `token_logprobs`."""
    token_ids: list[int]
    token_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals since the engine started, and the pools' present use. docs/python.md explains each."""

    prefill_tokens: int
    cached_tokens: int
    device_hit_tokens: int
    host_hit_tokens: int
    reuse_lost_tokens: int
    generated_tokens: int
    images_encoded: int
    steps: int
    preemptions: int
    host_loads: int
    snapshots_skipped: int
    compilations: int
    running_sequences: int
    waiting_sequences: int
    kv_tokens_running: int
    kv_tokens_used: int
    kv_cache_tokens: int
    snapshot_slots_used: int
    num_snapshot_slots: int
    host_bytes_used: int
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    weight_bytes: int = 0

"""What is new in a request, cut out on the engine's thread so that no other thread reads a live request."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from hybridlm import CompletionOutput
from hybridlm.engine import FinishReason, Job, Request, ScoreRequest
from serving.grpc.metrics import RequestMetrics


@dataclass(slots=True)
class Update:
    index: int
    """The request's place in its call."""
    deltas: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass(slots=True)
class _Sent:
    tokens: int = 0
    characters: int = 0
    last_token_at: float = 0.0


class Progress[J: Job](ABC):
    """Times are those of `time.monotonic`."""

    def __init__(self, request: J, index: int, arrived_at: float, metrics: RequestMetrics) -> None:
        self._request = request
        self._index = index
        self._arrived_at = arrived_at
        self._metrics = metrics

    @abstractmethod
    def take_update(self, now: float) -> Update | None:
        """After the request has changed. None if its caller has nothing to learn yet."""

    def _update(self, deltas: list[CompletionOutput], now: float) -> Update:
        if self._request.finished:
            self._metrics.total_time.observe(now - self._arrived_at)
        return Update(self._index, deltas, self._request.finished, self._request.num_cached_tokens)

    def _count_prompt(self) -> None:
        for counter in (self._metrics.prompt_tokens, self._metrics.queried_tokens):
            counter.inc(len(self._request.prompt.token_ids))

    def _count_end(self, reason: FinishReason) -> None:
        self._metrics.finished.labels(self._metrics.model, reason).inc()


class _Generating(Progress[Request]):
    def __init__(self, request: Request, index: int, arrived_at: float, metrics: RequestMetrics) -> None:
        super().__init__(request, index, arrived_at, metrics)
        self._sent = {completion: _Sent() for completion in request.completions}  # of the unfinished ones
        self._has_token = False

    def take_update(self, now: float) -> Update:
        deltas = []
        for completion, sent in list(self._sent.items()):
            delta = completion.output(sent.tokens, sent.characters)
            if delta.token_ids:
                self._time_token(sent, now)
            if delta.finish_reason is not None:
                self._count_end(delta.finish_reason)
                del self._sent[completion]
            elif not delta.token_ids:
                continue
            sent.tokens += len(delta.token_ids)
            sent.characters += len(delta.text)
            deltas.append(delta)
        return self._update(deltas, now)

    def _time_token(self, sent: _Sent, now: float) -> None:
        if sent.tokens:
            self._metrics.between_tokens.observe(now - sent.last_token_at)
        elif not self._has_token:
            self._has_token = True
            self._metrics.first_token.observe(now - self._arrived_at)
            self._count_prompt()
        sent.last_token_at = now


class _Scoring(Progress[ScoreRequest]):
    """Scores come all or none, so the one update is the last."""

    def take_update(self, now: float) -> Update | None:
        if not self._request.finished:
            return None
        if self._request.has_results:  # only then do its cached tokens count as hits
            self._count_prompt()
        self._count_end(end_of_scoring(self._request))
        return self._update([], now)


def progress_of(request: Job, index: int, arrived_at: float, metrics: RequestMetrics) -> Progress[Any]:
    if isinstance(request, ScoreRequest):
        return _Scoring(request, index, arrived_at, metrics)
    assert isinstance(request, Request)
    return _Generating(request, index, arrived_at, metrics)


def end_of_scoring(request: ScoreRequest) -> FinishReason:
    """A strand that fails has the others aborted, so an error outweighs an abort."""
    if request.succeeded:
        return "stop"
    return "error" if any(strand.finish_reason == "error" for strand in request.strands) else "abort"

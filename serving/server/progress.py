"""What is new in a request, cut out on the engine's thread so that no other thread reads a live request."""

from dataclasses import dataclass

from hybridlm import CompletionOutput
from hybridlm.request import Request
from serving.server.metrics import RequestMetrics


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


class Progress:
    """Times are those of `time.monotonic`."""

    def __init__(self, request: Request, index: int, arrived_at: float, metrics: RequestMetrics) -> None:
        self._request = request
        self._index = index
        self._arrived_at = arrived_at
        self._metrics = metrics
        self._sent = {completion: _Sent() for completion in request.completions}  # of the unfinished ones
        self._has_token = False

    def take_update(self, now: float) -> Update:
        deltas = []
        for completion, sent in list(self._sent.items()):
            delta = completion.output(sent.tokens, sent.characters)
            if delta.token_ids:
                self._time_token(sent, now)
            if delta.finish_reason is not None:
                self._metrics.finished.labels(self._metrics.model, delta.finish_reason).inc()
                del self._sent[completion]
            elif not delta.token_ids:
                continue
            sent.tokens += len(delta.token_ids)
            sent.characters += len(delta.text)
            deltas.append(delta)
        if self._request.finished:
            self._metrics.total_time.observe(now - self._arrived_at)
        return Update(self._index, deltas, self._request.finished, self._request.num_cached_tokens)

    def _time_token(self, sent: _Sent, now: float) -> None:
        if sent.tokens:
            self._metrics.between_tokens.observe(now - sent.last_token_at)
        elif not self._has_token:
            self._has_token = True
            self._metrics.first_token.observe(now - self._arrived_at)
            for counter in (self._metrics.prompt_tokens, self._metrics.queried_tokens):
                counter.inc(len(self._request.prompt.token_ids))
        sent.last_token_at = now

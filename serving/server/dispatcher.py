"""What every service and route shares: whether the server can take a call, and the way to its `AsyncLLM`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from types import MappingProxyType

from grpc import StatusCode

from hybridlm import AsyncLLM
from hybridlm.engine import Call, SlowReader, Submission, Update
from serving.server.metrics import RequestMetrics
from serving.server.refusal import Refusal, invalid
from serving.server.request_log import log_request, log_unbuilt
from serving.server.settings import Settings

_MAX_ID_LENGTH = 256
_MAX_UNREAD_BYTES = 64 << 20
GRPC = MappingProxyType({"route": "grpc"})
BRANCHES_PER_SEQUENCE = 8
"""A candidate or an option leaves its seat as its prefill ends. As completions, a thousand would fill the queue."""


def check_scored(last: Update, what: str) -> None:
    """Of a request that scores `what`, and has one update."""
    if (end := last.deltas[0].finish_reason) == "abort":
        raise Refusal(StatusCode.ABORTED, f"The request was aborted before its {what} were scored.")
    if end == "error":
        raise Refusal(StatusCode.INTERNAL, "The model's logits for this request are not finite.")


class Dispatcher:
    """Only the event loop calls it."""

    def __init__(self, settings: Settings, metrics: RequestMetrics) -> None:
        self.started: AsyncLLM | None = None
        """None while the model loads."""
        self.draining = False
        """Once it is set, no more requests are taken."""
        self._settings = settings
        self._metrics = metrics
        self._open_ids: set[str] = set()
        self._num_sequences = 0

    @property
    def llm(self) -> AsyncLLM:
        if self.started is None:
            raise Refusal(StatusCode.UNAVAILABLE, "The server is starting.")
        return self.started

    @property
    def num_open_requests(self) -> int:
        return len(self._open_ids)

    @property
    def open_ids(self) -> frozenset[str]:
        return frozenset(self._open_ids)

    def trouble(self) -> str | None:
        """Why the server is not healthy, if it is not."""
        if self.draining:
            return "The server is shutting down."
        if self.started is None:
            return "The server is starting."
        if (seconds := self.started.thread.busy_seconds()) > self._settings.stall_timeout:
            return f"The engine has stalled: one step has taken {seconds:.0f} s so far."
        return None

    @asynccontextmanager
    async def open(
        self,
        submissions: Sequence[Submission],
        message_bytes: int,
        *,
        slow_to_build: bool,
        room: int = 0,
        origin: Mapping[str, str] = GRPC,
    ) -> AsyncIterator[Call]:
        """Queue requests together. Leaving the block, in any way, frees them and their room in the queue.

        They take `room` there, or else room for each completion. An empty request id is made up. `origin` is for
        their lines in the log.
        """
        submissions = [each._replace(request_id=each.request_id or uuid.uuid4().hex) for each in submissions]
        request_ids = [each.request_id for each in submissions]
        room = room or sum(each.num_completions for each in submissions)
        self._check_admission(request_ids, room)
        self._num_sequences += room
        self._open_ids.update(request_ids)
        try:
            with self.llm.thread.open(submissions, _MAX_UNREAD_BYTES) as call:
                try:
                    await call.submit(message_bytes, slow_to_build=slow_to_build)
                except ValueError as error:
                    raise invalid(str(error)) from None
                except asyncio.CancelledError:
                    self._note_end(call, origin)
                    raise
                try:
                    yield call
                finally:
                    self._note_end(call, origin)
        except SlowReader:
            behind = f"The client reads too slowly: over {_MAX_UNREAD_BYTES >> 20} MiB of its answer piled up."
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, behind) from None
        finally:
            self._num_sequences -= room
            self._open_ids.difference_update(request_ids)

    def abort(self, request_ids: Sequence[str]) -> None:
        """It does not wait for the present step to end."""
        if self.started is not None:
            self.started.thread.abort_ids(self._open_ids.intersection(request_ids))

    def check_fits(self, num_sequences: int) -> None:
        """Refuse a call that even an empty queue could not take."""
        if num_sequences > self._capacity:
            raise invalid(
                f"The call needs room for {num_sequences} sequences, and the server holds {self._capacity} at most "
                "(max_num_seqs and max_num_queued_seqs). Split it, or lower n."
            )

    def check_room(self, num_sequences: int = 1) -> None:
        """Refuse a call that the queue cannot take now."""
        if self._num_sequences and not self.draining and self._num_sequences + num_sequences > self._capacity:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"The queue is full: {self._num_sequences} of {self._capacity} sequences are open. Try again later.",
            )

    def _note_end(self, call: Call, origin: Mapping[str, str]) -> None:
        for request, num_unfinished in zip(call.requests, call.unfinished, strict=False):
            log_request(origin, request, "abort" if num_unfinished else None)
        if not call.requests:  # the engine, whose deltas the metrics count, never saw them
            self._metrics.count_ends("abort", sum(each.num_completions for each in call.submissions))
            for submission in call.submissions:
                log_unbuilt(origin, submission.request_id)

    @property
    def _capacity(self) -> int:
        return self.llm.model_info.max_num_seqs + self._settings.max_num_queued_seqs

    def _check_admission(self, request_ids: list[str], num_sequences: int) -> None:
        if self.draining:
            raise Refusal(StatusCode.UNAVAILABLE, "The server is shutting down.")
        self.check_fits(num_sequences)
        if max(map(len, request_ids)) > _MAX_ID_LENGTH:
            raise invalid(f"A request_id may have {_MAX_ID_LENGTH} characters at most.")
        if len(set(request_ids)) < len(request_ids):
            raise invalid("Two requests of the group have the same request_id.")
        for request_id in self._open_ids.intersection(request_ids):
            raise Refusal(StatusCode.ALREADY_EXISTS, f"The request_id {request_id!r} belongs to an open request.")
        self.check_room(num_sequences)

"""What both services share: admission, tokenizing, and the way to the engine's thread and back.

Everything here runs on the event loop, except where a method says otherwise.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from grpc import StatusCode

from hybridlm.engine import Budget, Cancelled, EngineParts, Job, OverBudget, RequestFactory
from serving.grpc.call import Call
from serving.grpc.engine_thread import Deliveries, EngineThread
from serving.grpc.errors import Refusal, invalid
from serving.grpc.lanes import Lane, Lanes
from serving.grpc.metrics import RequestMetrics
from serving.grpc.settings import Settings

_MAX_ID_LENGTH = 256


class Submission[J: Job](NamedTuple):
    request_id: str
    """Empty to have one made up."""
    num_sequences: int
    """The room that it takes in the queue."""
    build: Callable[[RequestFactory, str], J]
    """Takes the request id. It runs on a tokenizing thread, and raises ValueError for bad input.

    It is called again, on another thread, if it was interrupted for being costly.
    """


class Dispatcher:
    def __init__(self, start: Callable[[], EngineParts], settings: Settings, metrics: RequestMetrics) -> None:
        self._event_loop = asyncio.get_running_loop()
        self.engine = EngineThread(start, self._deliver, metrics)
        self._settings = settings
        self._metrics = metrics
        self._open: dict[str, tuple[Call[Any], int]] = {}
        self._num_sequences = 0
        self._draining = False
        self._closed: asyncio.Future[Refusal] = self._event_loop.create_future()
        self._lanes = Lanes()

    @property
    def parts(self) -> EngineParts:
        """Outside the engine's thread, only for what never changes and for the factory."""
        if not self.engine.ready:
            raise Refusal(StatusCode.UNAVAILABLE, "The server is starting.")
        return self.engine.parts

    @property
    def num_open_requests(self) -> int:
        return len(self._open)

    def trouble(self) -> str | None:
        """Why the server is not healthy, if it is not."""
        if self._closed.done():
            return self._closed.result().details
        if self._draining:
            return "The server is shutting down."
        if not self.engine.ready:
            return "The server is starting."
        if (seconds := self.engine.busy_seconds()) > self._settings.stall_timeout:
            return f"The engine has stalled: one step has taken {seconds:.0f} s so far."
        return None

    @asynccontextmanager
    async def open[J: Job](
        self, submissions: Sequence[Submission[J]], message_bytes: int, *, slow_to_build: bool
    ) -> AsyncIterator[Call[J]]:
        """Queue requests together. Leaving the block, in any way, frees them and their room in the queue.

        Long messages and those that are `slow_to_build` have threads of their own, so no short prompt waits for them.
        """
        arrived_at = time.monotonic()
        call = Call[J]([submission.request_id or uuid.uuid4().hex for submission in submissions], self.engine.abort)
        num_sequences = sum(submission.num_sequences for submission in submissions)
        self._check_admission(call.request_ids, num_sequences)
        self._num_sequences += num_sequences
        self._open.update({request_id: (call, index) for index, request_id in enumerate(call.request_ids)})
        try:
            lane = self._lanes.first(message_bytes, slow_to_build=slow_to_build)
            try:
                call.requests = await self._build_in_lanes(submissions, call, lane)
            except Cancelled:
                self._metrics.finished.labels(self._metrics.model, "abort").inc(num_sequences)
                call.end_unbuilt([submission.num_sequences for submission in submissions])
            else:
                self.engine.submit(call.requests, call.receive, arrived_at)
                self.abort(call.aborted_early)
            yield call
        finally:
            call.abandoned = True
            call.budget.cancel()
            self._num_sequences -= num_sequences
            for request_id in call.request_ids:
                del self._open[request_id]
            if call.requests and call.num_unfinished:
                self.engine.abort(call.requests)

    def check_fits(self, num_sequences: int) -> None:
        """Refuse a call that even an empty queue could not take."""
        if num_sequences > self._capacity:
            raise invalid(
                f"The call needs room for {num_sequences} sequences, and the server holds {self._capacity} at most "
                "(max_num_seqs and max_num_queued_seqs). Split it, or lower n."
            )

    def check_room(self, num_sequences: int = 1) -> None:
        """Refuse a call that the queue cannot take now."""
        if self._num_sequences and not self._draining and self._num_sequences + num_sequences > self._capacity:
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"The queue is full: {self._num_sequences} of {self._capacity} sequences are open. Try again later.",
            )

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in self._open.keys() & request_ids:
            call, index = self._open[request_id]
            if call.requests:
                self.engine.abort([call.requests[index]])
            else:
                call.aborted_early.add(request_id)
                _stop_building_if_aborted(call)

    async def between_steps[Result](self, function: Callable[[], Result]) -> Result:
        return await self._unless_closed(asyncio.wrap_future(self.engine.call(function)))

    def start_draining(self) -> None:
        """Take no more requests."""
        self._draining = True

    def close(self, failure: Refusal) -> None:
        """End every open call with `failure`, and every later one."""
        if self._closed.done():
            return
        self._closed.set_result(failure)
        for call, _ in self._open.values():
            call.fail(failure)
        self._lanes.shut_down()

    async def _build_in_lanes[J: Job](self, submissions: Sequence[Submission[J]], call: Call[J], lane: Lane) -> list[J]:
        """The cost shows only as the work goes on. A call that outgrows its lane goes on in a slower one."""
        built: list[J] = []
        while True:
            call.budget = Budget(lane.seconds)
            _stop_building_if_aborted(call)
            build = partial(_build_rest, self.parts.factory.within(call.budget), submissions, call, built)
            try:
                await self._unless_closed(self._event_loop.run_in_executor(lane.threads, build))
                return built
            except OverBudget as excess:
                lane = self._lanes.allowing(excess.seconds)

    def _deliver(self, deliveries: Deliveries) -> None:
        """Runs on the engine's thread."""
        self._event_loop.call_soon_threadsafe(_hand_out, deliveries)

    @property
    def _capacity(self) -> int:
        return self.parts.limits.max_num_seqs + self._settings.max_num_queued_seqs

    def _check_admission(self, request_ids: list[str], num_sequences: int) -> None:
        if self._closed.done() or self._draining:
            raise Refusal(StatusCode.UNAVAILABLE, "The server is shutting down.")
        self.check_fits(num_sequences)
        if max(map(len, request_ids)) > _MAX_ID_LENGTH:
            raise invalid(f"A request_id may have {_MAX_ID_LENGTH} characters at most.")
        if len(set(request_ids)) < len(request_ids):
            raise invalid("Two requests of the group have the same request_id.")
        for request_id in self._open.keys() & request_ids:
            raise Refusal(StatusCode.ALREADY_EXISTS, f"The request_id {request_id!r} belongs to an open request.")
        self.check_room(num_sequences)

    async def _unless_closed[Result](self, work: asyncio.Future[Result]) -> Result:
        try:
            await asyncio.wait([work, self._closed], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            if not work.cancel() and not work.cancelled():
                work.exception()  # marks it as seen, should the caller have left
        if self._closed.done():
            raise self._closed.result()
        return work.result()


def _stop_building_if_aborted(call: Call[Any]) -> None:
    if len(call.aborted_early) == len(call.request_ids):
        call.budget.cancel()


def _build_rest[J: Job](
    factory: RequestFactory, submissions: Sequence[Submission[J]], call: Call[J], built: list[J]
) -> None:
    for index in range(len(built), len(submissions)):
        if call.abandoned:
            break
        try:
            built.append(submissions[index].build(factory, call.request_ids[index]))
        except ValueError as error:
            raise invalid(f"Prompt {index}: {error}" if len(submissions) > 1 else str(error)) from None


def _hand_out(deliveries: Deliveries) -> None:
    for receiver, update in deliveries:
        receiver(update)

"""One asynchronous call: requests that are built and queued together, and what their reader has yet to take."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hybridlm.engine.deltas import extend
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.lanes import Lane
from hybridlm.engine.request import Request
from hybridlm.inputs.budget import Budget, Cancelled, OverBudget
from hybridlm.outputs import CompletionOutput

if TYPE_CHECKING:
    from hybridlm.engine.thread import EngineThread

_MAX_JOINED_TOKENS = 1024  # keeps an update with log-probabilities under the 4 MiB that gRPC clients take by default
_TOKEN_BYTES, _LOGPROB_BYTES = 400, 130  # at most what the Python objects take

type Build = Callable[[RequestFactory, str], Request]
"""Takes the request id. It runs on a tokenizing thread, and again on another if it is interrupted for being costly."""


class Submission(NamedTuple):
    request_id: str
    build: Build
    num_completions: int = 1


@dataclass(slots=True)
class Update:
    index: int
    """The request's place in its call."""
    deltas: list[CompletionOutput]
    finished: bool


class SlowReader(Exception):
    """More of the answer was unread than the call allows."""


class _Unread:
    """Deltas by the index of their request and of their completion. Later ones are joined to those that are here."""

    def __init__(self) -> None:
        self.deltas: dict[tuple[int, int], CompletionOutput] = {}
        self.num_tokens = 0
        self.num_bytes = 0


class Call:
    """The engine never waits for the reader, and a reader that lags costs no more memory than its answer takes."""

    def __init__(self, thread: "EngineThread", submissions: Sequence[Submission], max_unread_bytes: float) -> None:
        self.submissions = submissions
        self.requests: list[Request] = []
        """Empty until all are built, and for good if all are aborted before that."""
        self._thread = thread
        self._arrived_at = time.monotonic()
        self._budget = Budget()
        self._aborted: set[int] = set()
        self._room = max_unread_bytes
        self._unfinished = [submission.num_completions for submission in submissions]  # as the reader knows
        self._lock = threading.RLock()
        self._unread: deque[_Unread] = deque()
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def submit(self, message_bytes: int, *, slow_to_build: bool, together: bool = False) -> None:
        """Build the requests and queue them: if `together`, with those of the calls that began beside this one.

        Long messages and those that are `slow_to_build` have threads of their own, so no short prompt waits for them.
        The cost shows only as the work goes on, and a call that outgrows its lane goes on in a slower one.
        """
        thread, built = self._thread, list[Request]()
        lane = thread.lanes.first(message_bytes, slow_to_build=slow_to_build)
        while len(built) < len(self.submissions):
            cohort = thread.cohort(lane) if together else Cohort(thread)
            cohort.enter()
            cohort.built[self] = []  # keeps its place, however long the others take
            try:
                await self._build_in(lane, built)
                cohort.built[self] = built
            except OverBudget as excess:
                lane = thread.lanes.allowing(excess.seconds)
            except Cancelled:
                for index, count in enumerate(self._unfinished):
                    for each in range(count):
                        self.receive(index, CompletionOutput(each, "", [], 0.0, None, "abort", None))
                return
            finally:
                cohort.leave()
        await self._until(lambda: bool(self.requests))

    def note_queued(self, requests: list[Request]) -> None:
        self.requests = requests
        self.abort(())  # those that were aborted meanwhile
        wake([self._take_waiter()])

    async def updates(self) -> AsyncGenerator[Update]:
        """Until every request has finished. Deltas that have piled up come joined."""
        num_open = len(self.submissions)
        while num_open:
            await self._until(partial(bool, self._unread), before_failing=True)
            with self._lock:
                if not self._unread:  # the reader has just been cut off
                    continue
                unread = self._unread.popleft()
                self._room += unread.num_bytes
            updates: dict[int, Update] = {}
            for (index, _), delta in unread.deltas.items():
                update = updates.get(index) or updates.setdefault(index, Update(index, [], False))
                update.deltas.append(delta)
                self._unfinished[index] -= delta.finish_reason is not None
                update.finished = not self._unfinished[index]
            for update in updates.values():
                num_open -= update.finished
                yield update

    def prompt_so_far(self, index: int) -> tuple[list[int], int]:
        """A request's prompt tokens, and how many were cached. One that was never built has none."""
        if not self.requests:
            return [], 0
        return self.requests[index].prompt.token_ids, self.requests[index].num_cached_tokens

    def abort(self, indices: Iterable[int]) -> None:
        """Any thread may call it, at any time. The reader still gets the last deltas."""
        with self._lock:
            self._aborted.update(indices)
            if self.requests and self._aborted:
                self._thread.abort([self.requests[index] for index in self._aborted])
                self._aborted.clear()
            elif len(self._aborted) == len(self.submissions):
                self._budget.cancel()

    def fail(self, failure: Exception) -> None:
        """Abort all. The reader gets what has come so far, and then `failure`."""
        self._failure = self._failure or failure
        self.abort(range(len(self.submissions)))
        wake([self._take_waiter()])

    def receive(self, index: int, delta: CompletionOutput) -> asyncio.Future[None] | None:
        """Runs on the engine's thread. Returns what the reader waits on, for `wake`."""
        size = _TOKEN_BYTES * len(delta.token_ids)
        if delta.logprobs:
            size += _LOGPROB_BYTES * sum(map(len, delta.logprobs))
        with self._lock:
            if self._failure is not None:
                return None
            self._room -= size
            if self._room >= 0:
                if not self._unread or self._unread[-1].num_tokens >= _MAX_JOINED_TOKENS:
                    self._unread.append(_Unread())
                unread = self._unread[-1]
                unread.num_tokens += len(delta.token_ids)
                unread.num_bytes += size
                if (head := unread.deltas.setdefault((index, delta.index), delta)) is not delta:
                    extend(head, delta)
                waiter, self._waiter = self._waiter, None
                return waiter
            self._unread.clear()
        self.fail(SlowReader())
        return None

    async def _until(self, ready: Callable[[], bool], *, before_failing: bool = False) -> None:
        while True:
            with self._lock:
                if self._failure is not None and not (before_failing and ready()):
                    raise self._failure
                if ready():
                    return
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    def _take_waiter(self) -> asyncio.Future[None] | None:
        with self._lock:
            waiter, self._waiter = self._waiter, None
        return waiter

    async def _build_in(self, lane: Lane, built: list[Request]) -> None:
        self._budget = Budget(lane.seconds)
        self.abort(())  # cancels the new budget if all are aborted
        work = lane.threads.submit(self._build_rest, self._budget, built)
        work.add_done_callback(lambda _: wake([self._take_waiter()]))
        try:
            await self._until(work.done)
            work.result()
        finally:
            work.cancel()
            del work  # an error in it holds this frame, and so the message, in a cycle

    def _build_rest(self, budget: Budget, built: list[Request]) -> None:
        factory = self._thread.factory.within(budget)
        for index in range(len(built), len(self.submissions)):
            budget.spend()
            request_id, build, _ = self.submissions[index]
            try:
                built.append(build(factory, request_id))
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}" if len(self.submissions) > 1 else str(error)) from None
            built[-1].arrived_at = self._arrived_at


class Cohort:
    """Calls of one event loop that reach the engine between the same two steps, so that it sees where they fork."""

    def __init__(self, thread: "EngineThread") -> None:
        self.built: dict[Call, list[Request]] = {}
        self._thread = thread
        self._num_building = 0

    def enter(self) -> None:
        self._num_building += 1

    def leave(self) -> None:
        self._num_building -= 1
        if not self._num_building and (built := {call: requests for call, requests in self.built.items() if requests}):
            self._thread.submit(built)
            for call, requests in built.items():
                call.note_queued(requests)


def wake(waiters: Iterable[asyncio.Future[None] | None]) -> None:
    """From any thread. Each event loop is woken once, however many of its tasks wait."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for waiter in waiters:
        if waiter is not None:
            by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, its_waiters in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            loop.call_soon_threadsafe(_resolve, its_waiters)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)

"""The thread that steps the engine for `AsyncLLM`. Others reach it through a queue, which it empties between steps."""

import asyncio
import logging
import math
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from hybridlm.engine.arguments import check_request_id
from hybridlm.engine.call import Call, Cohort, Lane, Lanes, Submission
from hybridlm.engine.core import Engine
from hybridlm.engine.deltas import Delta, Deltas
from hybridlm.engine.request import Changes, Request

logger = logging.getLogger(__name__)

_LONGEST_REST_SECONDS = 0.05  # a round's time includes whatever else the event loop did meanwhile

type Observer = Callable[[list[Delta]], None]


class EngineStopped(RuntimeError):
    """The engine's thread has ended. If it died, `__cause__` is why."""


class EngineThread(threading.Thread):
    """`observe` sees all deltas before their readers do. It runs on the readers' event loop, and must not keep them."""

    def __init__(self, engine: Engine, observe: Observer | None = None) -> None:
        super().__init__(name="hybridlm-engine", daemon=True)
        self.factory = engine.factory
        self.lanes = Lanes()
        self.stats = engine.stats()
        """As of the latest step or command, so that reading them waits for nothing."""
        self.failure: BaseException | None = None
        self.observe = observe
        self._engine = engine
        self._commands: queue.SimpleQueue[Callable[[Engine], object] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._lock = threading.RLock()  # for the rest
        self._links = WeakValueDictionary[asyncio.AbstractEventLoop, Link]()
        self._stopped = False
        self._calls: set[Call] = set()
        self._ids: dict[str, tuple[Call, range]] = {}  # with the places that each aborts
        self._futures: set[Future[Any]] = set()

    @contextmanager
    def open(
        self, submissions: Sequence[Submission], max_unread_bytes: float = math.inf, *, as_one: bool = False
    ) -> Iterator[Call]:
        """Leaving the block, in any way, frees the call's requests and their ids. If `as_one`, each id aborts all."""
        loop = asyncio.get_running_loop()
        with self._lock:
            call = Call(self._links.setdefault(loop, Link(self, loop)), submissions, max_unread_bytes)
            self._check_running()
            for submission in submissions:
                check_request_id(submission.request_id, self._ids)
            self._calls.add(call)
            for index, submission in enumerate(submissions):
                self._ids[submission.request_id] = call, range(len(submissions)) if as_one else range(index, index + 1)
        try:
            yield call
        finally:
            self.drop(call)
            with self._lock:
                self._calls.remove(call)

    def drop(self, call: Call) -> None:
        """Abort what is left of a call, and free those ids that are still its own."""
        with self._lock:
            for submission in call.submissions:
                if submission.request_id in self._ids and self._ids[submission.request_id][0] is call:
                    del self._ids[submission.request_id]
        call.abort(range(len(call.submissions)))

    def abort_ids(self, request_ids: Iterable[str]) -> None:
        """The ids are free again at once. An unknown one does nothing."""
        with self._lock:
            found = [self._ids.pop(each) for each in request_ids if each in self._ids]
        for call, places in found:
            call.abort(places)

    def fail_calls(self, failure: Callable[[], Exception]) -> None:
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            call.link.soon(call.link.fail, call, failure())

    def between_steps[Result](self, function: Callable[[Engine], Result]) -> Future[Result]:
        """It runs after every submission and abort that came before it."""
        future: Future[Result] = Future()

        def run(engine: Engine) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    result = function(engine)
                    self.stats = engine.stats()
                    future.set_result(result)
                except Exception as error:
                    future.set_exception(error)
            with self._lock:
                self._futures.remove(future)

        with self._lock:
            self._check_running()
            self._futures.add(future)
        self._commands.put(run)
        return future

    def submit(self, requests: list[Request]) -> None:
        self._commands.put(lambda engine: engine.submit(requests, stream=True))

    def abort(self, requests: list[Request]) -> None:
        self._commands.put(lambda engine: engine.abort(requests))

    def busy_seconds(self) -> float:
        """How long the present step, with the commands before it, has taken."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        """Returns when the present step has ended."""
        self._commands.put(None)
        if threading.current_thread() is not self:  # the garbage collector may call this from any thread
            self.join()

    def run(self) -> None:
        try:
            while self._turn(self._engine):
                pass
        except BaseException as error:
            logger.critical("The engine died.", exc_info=error)
            self.failure = cause = error
            while cause is not None:  # its frames would keep the weights and the pools
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__  # type: ignore[assignment]
        with self._lock:
            self._stopped = True
        self._busy_since = None
        self.fail_calls(self._stopped_error)
        for future in self._futures:
            with suppress(InvalidStateError):  # its caller has cancelled it
                future.set_exception(self._stopped_error())
        self.lanes.shut_down()
        del self._engine  # frees the weights and the pools

    def _turn(self, engine: Engine) -> bool:
        commands = []
        if engine.idle:
            self._busy_since = None
            commands.append(self._commands.get())
        self._busy_since = time.monotonic()
        # Only those that are there now, so that a flood of them cannot keep the steps from running.
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        for command in commands:
            if command is None:
                return False
            command(engine)
        if commands:
            self.stats = engine.stats()
        if not engine.idle:
            changes = engine.step()
            self.stats = engine.stats()
            with self._lock:
                links = [link for link in self._links.values() if link.readers]
            for link in links:
                link.post(changes if len(links) == 1 else link.own(changes))
        return True

    def _check_running(self) -> None:
        if self._stopped:
            raise self._stopped_error()

    def _stopped_error(self) -> EngineStopped:
        """One for each waiter, as an exception collects the frames that it passes through."""
        if self.failure is None:
            return EngineStopped("The engine has been shut down.")
        error = EngineStopped(f"The engine died: {type(self.failure).__name__}: {self.failure}")
        error.__cause__ = self.failure
        return error


class Link:
    """Between the engine's thread and one event loop. While the loop is busy, each sequence has one entry here."""

    def __init__(self, thread: EngineThread, loop: asyncio.AbstractEventLoop) -> None:
        self.thread = thread
        self._loop = loop
        self._cohorts: dict[Lane, Cohort] = {}
        self.readers: dict[Request, tuple[Call, int]] = {}
        self._lock = threading.Lock()
        self._deltas = Deltas()
        self._will_hand_out = False

    def cohort(self, lane: Lane) -> Cohort:
        """The same one for all who ask before the loop's next pass, as the tasks of a `gather` do."""
        if lane not in self._cohorts:
            self._cohorts[lane] = Cohort(self)
            self._cohorts[lane].num_building += 1
            self._loop.call_soon(lambda: self._cohorts.pop(lane).leave())
        return self._cohorts[lane]

    def submit(self, calls: dict[Call, list[Request]]) -> None:
        readers = {request: (call, place) for call, built in calls.items() for place, request in enumerate(built)}
        self.readers |= readers
        self.thread.submit(list(readers))
        for call, requests in calls.items():
            call.note_queued(requests)

    def own(self, changes: Changes) -> Changes:
        return {sequence: request for sequence, request in changes.items() if request in self.readers}

    def post(self, changes: Changes) -> None:
        """The engine's thread calls it."""
        with self._lock:
            if changes and not self._will_hand_out:
                self._will_hand_out = True
                self.soon(self._hand_out)
            self._deltas.note(changes)

    def soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Any thread may call it."""
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            self._loop.call_soon_threadsafe(function, *arguments)

    def fail(self, call: Call, failure: Exception) -> None:
        """What came before the failure is read before it."""
        try:
            self._deliver()
        finally:
            call.fail(failure)

    def _hand_out(self) -> None:
        """Readers and engine share the interpreter lock, so the readers rest for as long as their round has taken."""

        def rest() -> None:
            self._loop.call_later(min(time.thread_time() - start, _LONGEST_REST_SECONDS), self._hand_out)

        with self._lock:
            self._will_hand_out = has_news = bool(self._deltas.changes)
        if has_news:
            start = time.thread_time()
            try:
                self._deliver()
            finally:
                self._loop.call_soon(rest)  # it runs after the readers that were woken

    def _deliver(self) -> None:
        with self._lock:
            waiting, self._deltas = self._deltas, Deltas()
        deltas = [delta for delta in waiting if delta.request in self.readers]  # others are of loops that have closed
        if self.thread.observe is not None:
            self.thread.observe(deltas)
        for delta in deltas:
            call, place = self.readers[delta.request]
            call.receive(place, delta)
            if not call.unfinished[place]:
                del self.readers[delta.request]

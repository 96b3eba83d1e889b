"""The one thread that owns the engine. Others reach it through a queue, which it empties between two steps."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from hybridlm import Stats
from hybridlm.engine import EngineParts, Job
from serving.grpc.metrics import RequestMetrics
from serving.grpc.progress import Progress, Update, progress_of

type Receiver = Callable[[Update], None]
type Deliveries = list[tuple[Receiver, Update]]

_STATS_PATIENCE = 1.0


class EngineThread(threading.Thread):
    """`deliver` gets each step's updates at once, and must not block."""

    parts: EngineParts
    """Set once `ready` is true."""

    def __init__(
        self, start: Callable[[], EngineParts], deliver: Callable[[Deliveries], object], metrics: RequestMetrics
    ) -> None:
        super().__init__(name="engine", daemon=True)
        self.ready = False
        self.failure: BaseException | None = None
        """Why the engine failed to start, or died. Nothing else ends the thread."""
        self._start = start
        self._deliver = deliver
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._open: dict[Job, tuple[Progress[Any], Receiver]] = {}
        self._unseated: dict[Job, float] = {}
        self._changed: dict[Job, None] = {}
        self._busy_since: float | None = None
        self._stats: Stats | None = None
        self._next_stats: Future[None] | None = None

    def submit(self, requests: Sequence[Job], receiver: Receiver, arrived_at: float) -> None:
        self._commands.put(partial(self._submit, requests, receiver, arrived_at))

    def abort(self, requests: Sequence[Job]) -> None:
        self._commands.put(lambda: self.parts.loop.abort(requests))

    def call[Result](self, function: Callable[[], Result]) -> Future[Result]:
        """Run `function` between two steps. If the thread ends first, the future stays pending."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(run)
        return future

    def busy_seconds(self) -> float:
        """How long the present turn of the loop has taken."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def recent_stats(self) -> Stats | None:
        """Fresh if the present step ends soon, else the last that were read, so that a stall blocks no scrape."""
        if self.ready:
            if self._next_stats is None or self._next_stats.done():
                self._next_stats = self.call(self._read_stats)
            with suppress(TimeoutError):
                self._next_stats.result(_STATS_PATIENCE)
        return self._stats

    def run(self) -> None:
        try:
            self.parts = self._start()
            self._read_stats()
            self.ready = True
            while True:
                self._turn()
        except BaseException as error:
            self.failure = error

    def _turn(self) -> None:
        commands = []
        if self.parts.loop.idle:
            self._busy_since = None
            commands.append(self._commands.get())
        self._busy_since = time.monotonic()
        # Only those that are there now, so that a flood of them cannot keep the steps from running.
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        for command in commands:
            command()
        if not self.parts.loop.idle:
            step_at = time.monotonic()
            self.parts.loop.step()
            for request in [r for r in self._unseated if any(each.sequence.seat for each in r.strands)]:
                self._metrics.queue_time.observe(step_at - self._unseated.pop(request))
        self._send_updates()

    def _submit(self, requests: Sequence[Job], receiver: Receiver, arrived_at: float) -> None:
        for index, request in enumerate(requests):
            self._open[request] = progress_of(request, index, arrived_at, self._metrics), receiver
            self._unseated[request] = arrived_at
        self.parts.loop.submit(requests, self._note_change)

    def _note_change(self, request: Job) -> None:
        self._changed[request] = None

    def _send_updates(self) -> None:
        now, deliveries = time.monotonic(), []
        for request in self._changed:
            progress, receiver = self._open[request]
            if (update := progress.take_update(now)) is not None:
                deliveries.append((receiver, update))
            if request.finished:
                del self._open[request]
                self._unseated.pop(request, None)
        self._changed.clear()
        if deliveries:
            self._deliver(deliveries)

    def _read_stats(self) -> None:
        self._stats = self.parts.loop.stats()

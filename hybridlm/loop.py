"""The batching loop: plan a step, start it, and take in the step before while this one runs."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import jax

from hybridlm.cache import PrefixCache
from hybridlm.interrupts import deferred_interrupt
from hybridlm.outputs import Stats
from hybridlm.request import Completion, Request
from hybridlm.runner.runner import Runner
from hybridlm.scheduler import Limits, Scheduler, Seat, Sequence

logger = logging.getLogger(__name__)

type Listener = Callable[[Request], None]
"""Called under the loop's lock whenever a request has changed, and exactly once with the request finished."""


class _Step(NamedTuple):
    seats: list[Seat]
    samples: Any


class Loop:
    """Every method holds one lock, so threads take turns step by step."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self.scheduler = Scheduler(limits)
        self._limits = limits
        self._completions: dict[Sequence, Completion] = {}
        self._listeners: dict[Request, Listener] = {}
        self._abandoned: list[Request] = []
        self._in_flight: _Step | None = None
        self._lock = threading.RLock()
        self._busy = 0  # how many changes and pauses this thread is inside
        self._cached_tokens = 0  # of the finished requests
        self._generated_tokens = 0

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do."""
        with self._lock:
            return not self._completions and self._in_flight is None

    def submit(self, requests: Iterable[Request], listener: Listener | None = None) -> None:
        with self._change():
            for request in requests:
                if listener is not None:
                    self._listeners[request] = listener
                for completion in request.completions:
                    completion.request = request
                    self._completions[completion.sequence] = completion
                    self.scheduler.add(completion.sequence)

    def abort(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._abandoned += requests
            # The garbage collector can close a stream in the middle of a step. That step's end then does the work.
            if self._abandoned and not self._busy:
                with self._change():
                    pass

    def step(self) -> None:
        with self._change():
            plan = self.scheduler.schedule()
            samples = self.runner.dispatch(plan, lambda sequence: self._completions[sequence].sampling)
            previous, self._in_flight = self._in_flight, _Step(plan.sampled, samples) if plan else None
            if previous is not None:
                self._take_in(previous)

    def reset_prefix_cache(self) -> None:
        with self._change():
            self.scheduler.reset_prefix_cache()

    def stats(self) -> Stats:
        with self._lock:
            cache = self.scheduler.cache
            unfinished = {completion.request for completion in self._completions.values()}
            return Stats(
                **asdict(self.scheduler.counters),
                cached_tokens=self._cached_tokens + sum(request.num_cached_tokens for request in unfinished),
                generated_tokens=self._generated_tokens,
                running_sequences=self.scheduler.num_running,
                waiting_sequences=len(self._completions) - self.scheduler.num_running,
                kv_tokens_running=cache.pages.capacity - cache.num_available_pages,
                host_bytes_used=cache.host.bytes_used,
                compilations=self.runner.programs.num_compiled,
                kv_tokens_used=cache.pages.capacity - cache.pages.num_free,
                kv_cache_tokens=cache.pages.capacity,
                snapshot_slots_used=cache.num_snapshots,
                num_snapshot_slots=cache.num_snapshot_slots,
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No request advances, starts or ends inside the block."""
        with self._lock:
            try:
                self._busy += 1
                yield
            finally:
                self._busy -= 1
                self.abort([])

    @contextmanager
    def editing_cache(self) -> Iterator[PrefixCache]:
        """The transfers that the block queues are started when it ends."""
        with self._change():
            yield self.scheduler.cache
            self.runner.transfer(self.scheduler.cache.take_transfers())

    @contextmanager
    def _change(self) -> Iterator[None]:
        """Ctrl-C waits for the change to end. Any other exception may leave it half done, so the loop starts afresh."""
        with self._lock, deferred_interrupt():
            self._busy += 1
            try:
                yield
                while self._abandoned and self._busy == 1:
                    for completion in self._abandoned.pop().completions:
                        if completion.finish_reason is None:
                            completion.finish("abort")
                            self._retire(completion)
            except BaseException:
                self._start_afresh()
                raise
            finally:
                self._busy -= 1

    def _take_in(self, step: _Step) -> None:
        samples = jax.device_get(step.samples)
        if not step.seats:
            return
        tokens, finite, logprobs, ranks = (column.tolist() for column in samples[:4])
        broken = []
        for index, seat in enumerate(step.seats):
            if not seat.current:
                continue
            if not finite[index]:
                broken.append(seat)
                continue
            completion = self._completions[seat.sequence]
            ranking = []
            if completion.request.params.logprobs:
                ranking = list(
                    zip(samples.top_tokens[index].tolist(), samples.top_logprobs[index].tolist(), strict=True)
                )
            self.scheduler.accept(seat, tokens[index])
            completion.advance(logprobs[index], ranks[index], ranking)
            self._generated_tokens += 1
            if completion.finish_reason is None:
                self._report(completion.request)
            else:
                self._retire(completion)
        for sequence in self.scheduler.reject(broken) if broken else ():
            completion = self._completions[sequence]
            logger.error("Request %s ends with an error: its logits are not finite.", completion.request.request_id)
            completion.finish("error")
            self._retire(completion)

    def _retire(self, completion: Completion) -> None:
        self.scheduler.remove(completion.sequence, answered=completion.finish_reason in ("stop", "length"))
        del self._completions[completion.sequence]
        self._report(completion.request)

    def _report(self, request: Request) -> None:
        if request in self._listeners:
            self._listeners[request](request)
        if request.finished:
            self._listeners.pop(request, None)
            self._cached_tokens += request.num_cached_tokens
            for completion in request.completions:
                del completion.request

    def _start_afresh(self) -> None:
        logger.error("A step failed. Open requests end with an error, and the prefix cache is emptied.")
        for completion in self._completions.values():
            if completion.finish_reason is None:
                completion.finish("error")
        for request in {completion.request: None for completion in self._completions.values()}:
            self._report(request)
        self._completions.clear()
        self._in_flight = None
        self.scheduler = Scheduler(self._limits, self.scheduler.counters)
        self.runner.replace_pools()

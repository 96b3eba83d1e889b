"""The batching loop: plan a step, start it, and take in the step before while this one runs."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, cast

import jax

from hybridlm.cache import PrefixCache
from hybridlm.engine.constraints.matching import ConstraintError
from hybridlm.engine.interrupts import deferred_interrupt
from hybridlm.engine.job import Job, Strand
from hybridlm.engine.request import Completion
from hybridlm.outputs import Stats
from hybridlm.runner.runner import Runner
from hybridlm.runner.scorer import Scores
from hybridlm.scheduler import Limits, Plan, Scheduler, Seat, Sequence

logger = logging.getLogger(__name__)


class _Step(NamedTuple):
    sampled: list[Seat]
    wait: Callable[[], Any]
    """Returns when the step has ended, with its samples if it draws any."""
    scored: list[Seat]
    scores: list[Scores]


class Engine:
    """Every method holds one lock, so threads take turns step by step."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self.scheduler = Scheduler(limits)
        self._limits = limits
        self._strands: dict[Sequence, Strand] = {}
        self._constrained: set[Sequence] = set()
        self._listeners: dict[Job, Callable[[Any], None]] = {}
        self._watched: set[Job] = set()
        self._abandoned: list[Job] = []
        self._in_flight: _Step | None = None
        self._lock = threading.RLock()
        self._busy = 0  # how many changes and pauses this thread is inside
        self._cached_tokens = 0  # of the finished requests
        self._generated_tokens = 0

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do."""
        with self._lock:
            return not self._strands and self._in_flight is None

    def submit[J: Job](
        self, requests: Iterable[J], listener: Callable[[J], None] | None = None, *, every_token: bool = True
    ) -> None:
        """`listener` is called under the lock when a strand ends, and exactly once with the request finished.

        With `every_token`, it is called whenever the request has changed.
        """
        with self._change():
            for request in requests:
                if listener is not None:
                    self._listeners[request] = listener
                    if every_token:
                        self._watched.add(request)
                if request.finished:  # it has no candidates to score
                    self._report(request)
                for strand in request.strands:
                    strand.job = request
                    self._strands[strand.sequence] = strand
                    if isinstance(strand, Completion) and strand.constraint:
                        self._constrained.add(strand.sequence)
                    self.scheduler.add(strand.sequence)

    def abort(self, requests: Iterable[Job]) -> None:
        with self._lock:
            self._abandoned += requests
            # The garbage collector can close a stream in the middle of a step. That step's end then does the work.
            if self._abandoned and not self._busy:
                with self._change():
                    pass

    def step(self) -> None:
        with self._change():
            plan = self.scheduler.schedule(self.runner.buckets.trim)
            result = self.runner.dispatch(plan, lambda sequence: self._completion(sequence).sampling)
            scores = self.runner.score(plan)
            previous, masks = self._in_flight, {}
            if self._constrained and any(seat.sequence in self._constrained for seat in plan.sampled):
                # A mask follows from the token before. The device works on the forward pass meanwhile.
                self._take_in(previous)
                previous, masks = None, self._masks(plan)
            wait = self.runner.sample(plan, result, masks) if plan.sampled else partial(jax.block_until_ready, result)
            self._in_flight = _Step(plan.sampled, wait, plan.scored, scores) if plan else None
            self._take_in(previous)

    def reset_prefix_cache(self) -> None:
        with self._change():
            self.scheduler.reset_prefix_cache()

    def stats(self) -> Stats:
        with self._lock:
            cache = self.scheduler.cache
            unfinished = {strand.job for strand in self._strands.values()}
            return Stats(
                **asdict(self.scheduler.counters),
                cached_tokens=self._cached_tokens + sum(request.num_cached_tokens for request in unfinished),
                generated_tokens=self._generated_tokens,
                running_sequences=self.scheduler.num_running,
                waiting_sequences=len(self._strands) - self.scheduler.num_running,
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
                    for strand in self._abandoned.pop().strands:
                        if strand.sequence in self._strands:  # neither finished nor, after a Ctrl-C, never submitted
                            strand.finish("abort")
                            self._retire(strand)
            except BaseException:
                self._start_afresh()
                raise
            finally:
                self._busy -= 1

    def _completion(self, sequence: Sequence) -> Completion:
        return cast(Completion, self._strands[sequence])

    def _masks(self, plan: Plan) -> dict[int, Any]:
        """By index in `plan.sampled`."""
        masks = {}
        for index, seat in enumerate(plan.sampled):
            if seat.current and (completion := self._completion(seat.sequence)).constraint:
                try:
                    masks[index] = completion.allowed_tokens()
                except ConstraintError as error:
                    self._fail(seat.sequence, f"its constraint cannot be followed: {error}")
        return masks

    def _take_in(self, step: _Step | None) -> None:
        if step is None:
            return
        samples = step.wait()
        for scores in step.scores:
            scores.answer_queries()
        broken = self._take_samples(step.sampled, samples) if step.sampled else []
        broken += self._take_scores(step.scored)
        for sequence in self.scheduler.reject(broken) if broken else ():
            self._fail(sequence, "its logits are not finite")

    def _take_samples(self, seats: list[Seat], samples: Any) -> list[Seat]:
        """Returns the seats whose logits were not finite."""
        tokens, finite, logprobs = (column.tolist() for column in samples[:3])
        completions, accept, broken = cast(dict[Sequence, Completion], self._strands), self.scheduler.accept, []
        for index, seat in enumerate(seats):
            sequence = seat.sequence
            if sequence.seat is not seat:  # `seat.current`, without the cost of a call for each token
                continue
            if not finite[index] or (sequence.queries and not self.scheduler.accept_scores(seat)):
                broken.append(seat)
                continue
            completion, token = completions[sequence], tokens[index]
            accept(seat, token)
            if completion.logprobs is not None:
                ranking = zip(samples.top_tokens[index].tolist(), samples.top_logprobs[index].tolist(), strict=True)
                completion.record_ranking(logprobs[index], int(samples.ranks[index]), ranking)
            completion.advance(token, logprobs[index])
            self._generated_tokens += 1
            if completion.finish_reason is not None:
                self._retire(completion)
            elif self._watched and completion.job in self._watched:
                self._listeners[completion.job](completion.job)
        return broken

    def _take_scores(self, seats: list[Seat]) -> list[Seat]:
        """Returns the seats that have reached their end with a query unanswered."""
        broken = []
        for seat in seats:
            if not seat.current:
                continue
            if self.scheduler.accept_scores(seat):
                strand = self._strands[seat.sequence]
                strand.job.has_results = True
                strand.finish("length")
                self._retire(strand)
            else:
                broken.append(seat)
        return broken

    def _fail(self, sequence: Sequence, cause: str) -> None:
        strand = self._strands[sequence]
        logger.error("Request %s ends with an error: %s.", strand.job.request_id, cause)
        if not sequence.draws:  # scores come all or none
            self._abandoned.append(strand.job)
        strand.finish("error")
        self._retire(strand)

    def _retire(self, strand: Strand) -> None:
        answered = strand.finish_reason in ("stop", "length") and strand.sequence.draws
        self.scheduler.remove(strand.sequence, answered=answered)
        del self._strands[strand.sequence]
        strand.release()
        self._constrained.discard(strand.sequence)
        self._report(strand.job)

    def _report(self, request: Job) -> None:
        if request in self._listeners:
            self._listeners[request](request)
        if request.finished:
            self._listeners.pop(request, None)
            self._watched.discard(request)
            self._cached_tokens += request.num_cached_tokens
            for strand in request.strands:
                del strand.job

    def _start_afresh(self) -> None:
        logger.error("A step failed. Open requests end with an error, and the prefix cache is emptied.")
        for strand in self._strands.values():
            if strand.finish_reason is None:
                strand.finish("error")
        for request in {strand.job: None for strand in self._strands.values()}:
            self._report(request)
        self._strands.clear()
        self._constrained.clear()
        self._in_flight = None
        self.scheduler = Scheduler(self._limits, self.scheduler.counters)
        self.runner.replace_pools()

"""The engine: submit requests, abort them, and take steps that return what changed."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np

from hybridlm.cache import PrefixCache
from hybridlm.engine.constraints.matching import Constraint, ConstraintError
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.interrupts import Interrupts
from hybridlm.engine.request import Changes, Request
from hybridlm.engine.saver import CacheSaver
from hybridlm.engine.speculation import RunPass, Speculation
from hybridlm.outputs import FinishReason, Stats
from hybridlm.runner.runner import Runner
from hybridlm.runner.scorer import Scores
from hybridlm.scheduler import Limits, Plan, Scheduler, Seat, Sequence

logger = logging.getLogger(__name__)


class _Pass(NamedTuple):
    """A forward pass that the device has been given."""

    sampled: list[Seat]
    wait: Callable[[], Any]
    """Returns when the pass has ended, with a sample for each of `sampled`."""
    scored: list[Seat]
    scores: list[Scores]


class Engine:
    """Every method holds one lock, so threads take turns step by step. `factory` and `model` need no lock."""

    def __init__(
        self,
        runner: Runner,
        limits: Limits,
        factory: RequestFactory,
        saver: CacheSaver,
        speculation: Speculation | None = None,
    ) -> None:
        self.factory = factory
        self.model = factory.model
        self.runner = runner
        self.speculation = speculation
        self.scheduler = Scheduler(limits)
        self.interrupts = Interrupts()
        self._limits = limits
        self._saver = saver
        self._open: dict[Sequence, Request] = {}
        self._constrained: dict[Sequence, Constraint] = {}
        self._abandoned: list[Request] = []
        self._in_flight: _Pass | RunPass | None = None
        self._changes: Changes = {}  # what the next step to return will report
        self._lock = threading.RLock()
        self._busy = 0  # how many changes and pauses this thread is inside
        # One integer object for each id. Answers then take less memory, and copy faster in the processor's cache.
        self._token_objects = np.arange(self.model.vocab_size).astype(object)
        self._cached_tokens = 0
        self._generated_tokens = 0

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do or to report."""
        with self._lock:
            return not (self._open or self._in_flight or self._changes)

    def submit(self, requests: Iterable[Request], *, stream: bool = False) -> None:
        """Queue requests of `factory`. Those submitted between the same two steps share their prefixes.

        With `stream`, every step reports the completions that have grown. Without it, each is reported at its end.
        """
        with self._change():
            for request in requests:
                request.streams = stream
                if not request.sequences:  # it has no candidates to score
                    request.note_time("finished_time")
                    self._changes[Sequence([], 0, np.empty(0, bool), finish_reason="stop")] = request
                self._constrained.update(request.constraints)
                self._queue(request, request.sequences)
                for herald in request.branches.heralds if request.branches else ():
                    self.scheduler.expect(herald)

    def abort(self, requests: Iterable[Request]) -> None:
        """Free what they hold. The next step reports their ends. A request that is not open is passed over."""
        with self._lock:
            self._abandoned += requests
            # The garbage collector can close a stream in the middle of a step. That step's end then does the work.
            if self._abandoned and not self._busy:
                with self._change():
                    pass

    def step(self) -> Changes:
        """Start a forward pass, take in the one before while it runs, and return what that changed.

        If it raises, the open requests end with an error, which the next step reports, and the cache is empty.
        """
        with self._change():
            plan = self._schedule()
            for seat, _ in plan.admitted:
                self._open[seat.sequence].note_time("first_scheduled_time")
            result = self.runner.dispatch(plan, lambda sequence: self._open[sequence].sampling(sequence))
            if self.speculation is not None and plan.runs:
                verified = self.speculation.verifier.start(plan)
                self._in_flight = self.speculation.sample(plan, verified, self._masks(plan), self._constrained)
            else:
                self._sample(plan, result)
            changes, self._changes = self._changes, {}
        return changes

    def stats(self) -> Stats:
        with self._lock:
            cache = self.scheduler.cache
            return Stats(
                **vars(self.scheduler.counters),
                cached_tokens=self._cached_tokens,
                generated_tokens=self._generated_tokens,
                running_sequences=self.scheduler.num_running,
                waiting_sequences=len(self._open) - self.scheduler.num_running,
                kv_tokens_running=cache.pages.capacity - cache.num_available_pages,
                host_bytes_used=cache.host.bytes_used,
                compilations=self.runner.compiler.num_compiled,
                weight_bytes=self.runner.weight_bytes,
                kv_tokens_used=cache.pages.capacity - cache.pages.num_free,
                kv_cache_tokens=cache.pages.capacity,
                snapshot_slots_used=cache.num_snapshots,
                num_snapshot_slots=cache.num_snapshot_slots,
            )

    def reset_prefix_cache(self) -> None:
        with self._change():
            self.scheduler.reset_prefix_cache()

    def save_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        self._saver.save(self, path)

    def load_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        self._saver.load(self, path)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block, no other thread advances, starts or ends a request."""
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
        """Ctrl-C waits for the change to end. Any other exception may leave it half done, so all starts afresh."""
        with self._lock, self.interrupts.deferred():
            self._busy += 1
            try:
                yield
                while self._abandoned and self._busy == 1:
                    for sequence in self._abandoned.pop().sequences:
                        if sequence in self._open:  # neither finished nor, after a Ctrl-C, never submitted
                            self._retire(sequence, "abort")
            except BaseException:
                self._start_afresh()
                raise
            finally:
                self._busy -= 1

    def _queue(self, request: Request, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._open[sequence] = request
            self.scheduler.add(sequence)

    def _schedule(self) -> Plan:
        """Drafts follow from a sequence's last token, and nothing can follow a run until its length is known."""
        if (speculation := self.speculation) is None:
            return self.scheduler.schedule(self.runner.trim)
        running = self._in_flight
        if isinstance(running, RunPass) or (
            running and speculation.is_worth_waiting(self.scheduler, self._constrained)
        ):
            self._in_flight = None
            self._take_in(running)
        choose = None if self._in_flight else partial(speculation.choose, self._constrained)
        plan = self.scheduler.schedule(self.runner.trim, choose)
        speculation.drafter.note(plan)
        return plan

    def _sample(self, plan: Plan, result: Any) -> None:
        """Start on the plan's samples and scores, and take in the pass before it."""
        scores = self.runner.score(plan)
        previous, masks = self._in_flight, {}
        if self._constrained and any(seat.sequence in self._constrained for seat in plan.sampled):
            # A mask follows from the token before. The device works on the forward pass meanwhile.
            self._take_in(previous)
            previous, masks = None, self._masks(plan)
        wait = self.runner.sample(plan, result, masks) if plan.sampled else partial(jax.block_until_ready, result)
        self._in_flight = _Pass(plan.sampled, wait, plan.scored, scores) if plan else None
        self._take_in(previous)

    def _masks(self, plan: Plan) -> dict[int, Any]:
        """By index in `plan.sampled`."""
        masks = {}
        for index, seat in enumerate(plan.sampled):
            if seat.current and seat.sequence in self._constrained:
                try:
                    masks[index] = self._constrained[seat.sequence].allowed_tokens()
                except ConstraintError as error:
                    self._fail(seat.sequence, f"its constraint cannot be followed: {error}")
        return masks

    def _take_in(self, finished: _Pass | RunPass | None) -> None:
        if finished is None:
            return
        if isinstance(finished, RunPass):
            assert self.speculation is not None
            broken = self.speculation.take_in(finished, self.scheduler, self._take_samples)
        else:
            samples = finished.wait()
            for scores in finished.scores:
                scores.answer_queries()
            broken = self._take_samples(finished.sampled, samples) if finished.sampled else {}
            broken |= self._take_scores(finished.scored)
        for sequence in self.scheduler.reject(list(broken)) if broken else ():
            self._fail(sequence, "its logits are not finite")

    def _take_samples(self, seats: list[Seat], samples: Any) -> dict[Seat, None]:
        """Returns the seats whose logits were not finite.

        A seat that is listed several times gets several tokens, in order. Those after its end or a fault are dropped.
        """
        requests, changes, broken = self._open, self._changes, dict[Seat, None]()
        tokens = self._token_objects.take(samples.tokens, mode="clip").tolist()
        all_finite = bool(samples.finite[: len(seats)].all())
        for index, seat, token, logprob in zip(count(), seats, tokens, samples.logprobs.tolist()):
            sequence = seat.sequence
            if seat.quiet_tokens and all_finite and token not in (request := requests[sequence]).end_token_ids:
                seat.quiet_tokens -= 1  # nearly every token needs no more than this
                sequence.tokens.append(token)
                sequence.answer.append(token)
            elif not seat.current or seat in broken:
                continue
            elif not self._accept(request := requests[sequence], seat, token, samples, index):
                broken[seat] = None
                continue
            self._generated_tokens += 1
            sequence.cumulative_logprob += logprob
            if request.streams:
                changes[sequence] = request
        return broken

    def _accept(self, request: Request, seat: Seat, token: int, samples: Any, index: int) -> bool:
        """False if the sample, or a score of the prompt, is not finite."""
        sequence = seat.sequence
        if not samples.finite[index] or (sequence.queries and not self.scheduler.accept_scores(seat)):
            return False
        self.scheduler.accept(seat, token)
        sequence.answer.append(token)
        if sequence.logprobs is not None:
            top = zip(samples.top_tokens[index].tolist(), samples.top_logprobs[index].tolist(), strict=True)
            logprob, rank = samples.logprobs.item(index), samples.ranks.item(index)
            sequence.logprobs.append(request.ranking(token, logprob, rank, top))
        if len(sequence.answer) == 1:
            request.note_time("first_token_time")
            self._cached_tokens += request.count_cached_tokens()
        if reason := request.reason_to_end(sequence):
            self._retire(sequence, reason)
        elif request.is_plain:
            seat.quiet_tokens = sequence.max_length - len(sequence.tokens) - 1
        return True

    def _take_scores(self, seats: list[Seat]) -> dict[Seat, None]:
        """Returns the seats that have reached their end with a query unanswered."""
        broken: dict[Seat, None] = {}
        for seat in seats:
            if not seat.current:
                continue
            if self.scheduler.accept_scores(seat):
                self._open[seat.sequence].has_results = True
                self._retire(seat.sequence, "length")
            else:
                broken[seat] = None
        return broken

    def _fail(self, sequence: Sequence, cause: str) -> None:
        request = self._open[sequence]
        logger.error("Request %s ends with an error: %s.", request.request_id, cause)
        if not sequence.draws:  # scores come all or none
            self._abandoned.append(request)
        self._retire(sequence, "error")

    def _retire(self, sequence: Sequence, reason: FinishReason) -> None:
        if not sequence.draws:
            self._unfold(self._open[sequence], goes_on=reason == "length")
        self.scheduler.remove(sequence, answered=reason in ("stop", "length") and sequence.draws)
        self._close(sequence, reason)

    def _unfold(self, request: Request, *, goes_on: bool) -> None:
        """Before one of its branches is closed, so that a request with tries left never counts as finished."""
        assert request.branches is not None
        if goes_on:
            branches, heralds = request.unfold()
            self._queue(request, branches)
        else:
            heralds = request.branches.give_up()
        for herald in heralds:
            self.scheduler.remove(herald)

    def _close(self, sequence: Sequence, reason: FinishReason) -> None:
        request = self._open.pop(sequence)
        self._constrained.pop(sequence, None)
        if self.speculation is not None:
            self.speculation.drafter.source.forget(sequence)
        request.constraints.pop(sequence, None)
        # The request may yet wait for thousands of other completions, so it keeps no copy of the prompt.
        sequence.finish_reason, sequence.tokens, sequence.tail = reason, [], []
        request.num_unfinished -= 1
        if not request.num_unfinished:
            request.note_time("finished_time")
        if request.has_results:  # a preemption may have had more of the prompt computed
            self._cached_tokens += request.count_cached_tokens()
        if sequence.draws or not request.num_unfinished:
            self._changes[sequence] = request

    def _start_afresh(self) -> None:
        logger.error("A step failed. Open requests end with an error, and the prefix cache is emptied.")
        for sequence in list(self._open):
            self._close(sequence, "error")
        self._in_flight = None
        self.scheduler = Scheduler(self._limits, self.scheduler.counters)
        self.runner.replace_pools()
        if self.speculation is not None:
            self.speculation.verifier.reset()

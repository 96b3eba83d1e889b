"""Decides who runs: queueing, admission, decode, preemption, and what a failure takes with it."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

import numpy as np

from hybridlm.cache import Node, PrefixCache, Reason
from hybridlm.cache.transfers import Install
from hybridlm.scheduler.decoding import DecodingRows
from hybridlm.scheduler.grouping import Grouper
from hybridlm.scheduler.image_planner import ImagePlanner
from hybridlm.scheduler.limits import Counters, Limits
from hybridlm.scheduler.loading import plan_loads
from hybridlm.scheduler.placement import Placement
from hybridlm.scheduler.plan import Plan
from hybridlm.scheduler.prefill import PrefillPlanner, Trim
from hybridlm.scheduler.sequence import Seat, Sequence

_DECODE_HEADROOM = 16
"""Admission leaves each running sequence pages for this many tokens, or a newcomer would be preempted at once."""
_LOOKAHEAD = 1024
"""Admission passes over at most this many queued sequences, which bounds its work in a step."""

type ChooseDrafts = Callable[[dict[Seat, int], int], list[list[int]]]
"""From the most drafts that each seat may have and that all may have together, to each seat's, or to an empty list."""


class Scheduler:
    def __init__(
        self, limits: Limits, counters: Counters | None = None, placement: type[Placement] = Placement
    ) -> None:
        self.counters = counters or Counters()
        self.cache = PrefixCache(
            num_pages=limits.kv_cache_tokens,
            num_slots=limits.num_slots - 1,
            num_snapshot_slots=limits.num_snapshot_slots,
            host=limits.host,
            stateless=limits.stateless,
        )
        self.images = ImagePlanner(limits.embedding_rows, self.counters)
        self._limits = limits
        self._placement = placement(self.cache, limits)
        self._planner = PrefillPlanner(
            self.cache, self._placement, self.images, self.counters, limits.max_new_snapshots
        )
        self._arrived: dict[Sequence, None] = {}
        self._expected: dict[Sequence, None] = {}
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Seat, int] = {}  # with their rows, oldest first
        self._prefilling: dict[Seat, None] = {}
        self._decoding = DecodingRows(limits.max_num_seqs, limits.ring_length)
        self.grouper = Grouper(limits.max_num_seqs)
        self._free_rows = list(range(limits.max_num_seqs - 1, -1, -1))

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def only_decodes(self) -> bool:
        """False if a prompt is under way or has just arrived. The next step is then unlikely to verify drafts."""
        return not (self._prefilling or (self._arrived and self._free_rows))

    def room_for_drafts(self) -> dict[Seat, int]:
        """For each seat that decodes, how many drafts may follow its last known token.

        A run ends before the last token of an answer, and passes over no periodic checkpoint.
        """
        room, interval = {}, self._limits.snapshot_interval
        for seat in self._running:
            if not seat.prefilling and seat.sequence.draws:
                length = len(seat.sequence.tokens)
                left = seat.sequence.max_length - 1 - length
                room[seat] = min(self._limits.max_drafts, left, -length % interval if interval else left)
        return room

    def add(self, sequence: Sequence) -> None:
        assert sequence.length < sequence.max_length <= self._limits.max_model_len <= self._limits.kv_cache_tokens
        self._register(sequence)
        self._arrived[sequence] = None

    def expect(self, sequence: Sequence) -> None:
        """It never runs. Until it is removed, the cache counts on sequences that are yet to come along its path."""
        self._register(sequence)
        self._expected[sequence] = None

    def remove(self, sequence: Sequence, *, answered: bool = False) -> None:
        """Release all that a sequence holds. If it has `answered` in full, its state stays for a continuation."""
        if sequence.seat is not None:
            self._vacate(sequence.seat, Reason.ANSWER if answered and not sequence.private else None)
        else:
            self.cache.unregister(sequence.leaf)
        self._arrived.pop(sequence, None)
        self._expected.pop(sequence, None)
        self._waiting.pop(sequence, None)
        if sequence.private:
            self.cache.purge(sequence.leaf.root)

    def schedule(self, trim: Trim | None = None, choose_drafts: ChooseDrafts | None = None) -> Plan:
        """Plan the next step. The one before may still be running.

        `trim` may lower the number of tokens in a step that prefills. A step that does not may verify drafts, but
        `choose_drafts` is only for when no step is running. One that has runs must end before the next is planned.
        """
        plan = Plan()
        self._waiting.update(dict.fromkeys(_relatives_together(self.cache, list(self._arrived))))
        self._arrived.clear()
        has_pages = self._plan_decodes(plan)
        budget = self._limits.max_num_batched_tokens - len(plan.decodes)
        prefilling, overflow = [], []
        if has_pages and budget:
            self._admit(plan, budget)
            prefilling = list(self._prefilling)
            overflow = self._planner.plan(plan, prefilling, budget, self._slots_to_lend(), trim, self._newcomers())
            for seat in prefilling:
                if not seat.prefilling:
                    self.images.release(seat)
                    del self._prefilling[seat]
                    self._decoding.start(seat)
        if choose_drafts is not None and plan.decodes and not plan.trees:
            self._plan_runs(plan, choose_drafts)
        plan.groups = self.grouper.groups(plan)
        plan.check()
        self.counters.steps += bool(plan)
        plan.transfers = self.cache.take_transfers()
        self.cache.admit(overflow)
        plan_loads(self.cache, self.counters, [seat for seat in prefilling if seat.prefilling])
        plan.prefetch = [transfer.block for transfer in self.cache.transfers if isinstance(transfer, Install)]
        return plan

    def accept(self, seat: Seat, token: int) -> None:
        """Record a token that was drawn from finite logits."""
        sequence = seat.sequence
        if seat.draft_pages:
            self._confirm(seat, len(sequence.tokens))
        sequence.tokens.append(token)
        if not sequence.leaf.verified:
            self.cache.verify(sequence.leaf)

    def end_run(self, seat: Seat) -> None:
        """For a seat that goes on, after a run's tokens. Its state has consumed all of them but the last."""
        self._confirm(seat, max(len(seat.sequence.tokens) - 1, seat.position))
        self.cache.release_pages(np.array(seat.draft_pages, np.int32))
        seat.draft_pages = []

    def accept_scores(self, seat: Seat) -> bool:
        """For a seat that has queries, once those of its prefill's last step are in. False if it is to be rejected."""
        sequence = seat.sequence
        if answered := all(query.answered for query in sequence.queries):
            self.cache.verify(sequence.leaf)
            sequence.queries.clear()
        return answered

    def reject(self, seats: list[Seat]) -> list[Sequence]:
        """Handle a step's non-finite logits, after its finite ones. Returns the sequences that have to end.

        A NaN spreads to earlier tokens of its segment, so every unverified node on such a path is dropped and its
        users start again. For the same reason the fault may be another sequence's: one with such nodes gets a second
        try on its own. So does one with queries, as others may have computed some of them.
        """
        failed, suspects = [], []
        for seat in seats:
            suspect = next((node for node in seat.sequence.leaf.path() if not node.verified), None)
            if seat.sequence.private or (suspect is None and not seat.sequence.queries):
                failed.append(seat.sequence)
                continue
            seat.sequence.private = True
            if suspect is None:
                self._preempt(seat, back_up=False)
            else:
                suspects.append(suspect)
        for seat in reversed(list(self._running)):
            if not set(suspects).isdisjoint(seat.sequence.leaf.path()):
                self._preempt(seat, back_up=False)
        for suspect in suspects:
            self.cache.purge(suspect)
        return failed

    def reset_prefix_cache(self) -> None:
        self.cache.reset()
        self.images.embeddings.reset()
        for sequence in (*self._waiting, *self._arrived, *self._expected):
            self._register_again(sequence)

    def _newcomers(self) -> int:
        """The queued sequences, for whose sake a step may be cut to a full size.

        None count while branches that score hold every seat. The next step is planned before they leave, so it would
        have nothing in it but what was cut off.
        """
        next_step_has_others = self._free_rows or any(seat.sequence.draws for seat in self._running)
        return len(self._waiting) if next_step_has_others else 0

    def _slots_to_lend(self) -> int:
        """Those of the empty seats can hold a snapshot for one step, on its way to the host."""
        per_seat = self._limits.num_running_slots // self._limits.max_num_seqs
        return per_seat * len(self._free_rows) if self._limits.host.capacity else 0

    def _plan_decodes(self, plan: Plan) -> bool:
        """False if pages are short and the step in flight has to end first.

        Its results may free pages. And a preempted sequence can resume from its state only if it has its next token.
        """
        decoding, rows = self._decoding.among(self._running)
        self._placement.before_decode(decoding)
        while len(decoding) > self.cache.num_available_pages:
            if any(seat.awaits_token for seat in self._running):
                return False
            self._preempt(next(reversed(self._running)), back_up=True)
            decoding, rows = self._decoding.among(self._running)
        plan.decodes = self._decoding.advance(decoding, rows, self.cache.take_pages(len(decoding)))
        plan.sampled += decoding
        return True

    def _plan_runs(self, plan: Plan, choose_drafts: ChooseDrafts) -> None:
        """Drafts take only pages that no running sequence holds, so they preempt nobody."""
        room = self.room_for_drafts()
        assert list(room) == plan.sampled and all(seat.position == len(seat.sequence.tokens) for seat in room)
        if not (drafts := choose_drafts(room, self.cache.num_available_pages)):
            return
        self.counters.draft_tokens += (count := sum(map(len, drafts)))
        pages = iter(self.cache.take_pages(count).tolist())
        for seat, decode, own in zip(room, plan.decodes, drafts, strict=True):
            plan.runs.append(self._decoding.add_drafts(seat, decode, own, list(islice(pages, len(own)))))
        plan.run_groups = self.grouper.run_groups(plan)

    def _confirm(self, seat: Seat, position: int) -> None:
        self.counters.accepted_draft_tokens += position - seat.position
        self._decoding.confirm(seat, position - seat.position)

    def _admit(self, plan: Plan, budget: int) -> None:
        """Seat queued sequences in order. Each gets the pages for its whole prompt, so prefill never runs out."""
        if not (self._waiting and self._free_rows):
            return
        headroom = sum(_headroom(seat.sequence) for seat in self._running)
        longest_wait = 0
        images_wait = False
        shareable = self.cache.shareable
        for sequence in islice(self._waiting, len(self._free_rows) + _LOOKAHEAD):
            if not self._free_rows:
                break
            path = sequence.leaf.path()
            wait = sum(len(node.tokens) for node in path if node.pins and not node.written and shareable(node))
            if wait > budget and (self._limits.num_snapshot_slots or self._limits.stateless):
                # Its prefix takes others more than this step, and the cache can hold the result for it. So it leaves
                # the seat to a sequence that can run.
                longest_wait = max(longest_wait, wait)
                continue
            if longest_wait and sum(len(node.tokens) for node in path if node.pages is None) > longest_wait // 2:
                continue  # only short work overtakes, or those that wait would find every seat taken
            images = self.images.to_compute(sequence, path)
            if images and (images_wait or not self.images.has_room(sequence, images)):
                images_wait = True  # text may overtake, but other images could keep the pool full for ever
                continue
            headroom += _headroom(sequence)
            if self.cache.pages_to_pin(sequence.leaf) + 1 + headroom > self.cache.num_available_pages:
                break
            pages = np.concatenate([self.cache.pin(sequence.leaf), self.cache.take_pages(1)])
            sequence.tokens, sequence.tail = sequence.tokens + sequence.tail, []
            sequence.seat = Seat(sequence, self._free_rows.pop(), sequence.leaf.root, [int(pages[-1])])
            self._running[sequence.seat], self._prefilling[sequence.seat] = sequence.seat.row, None
            self.grouper.seat(sequence.seat.row, sequence.leaf)
            self.images.hold(sequence.seat, images)
            if sequence.boundary_node is not None:
                self.cache.reserve(sequence.boundary_node)
            plan.admitted.append((sequence.seat, pages))
        for seat, _ in plan.admitted:
            del self._waiting[seat.sequence]

    def _preempt(self, seat: Seat, *, back_up: bool) -> None:
        """Back to the head of the queue. A backup is a snapshot like any other, so eviction takes it to the host."""
        self.counters.preemptions += 1
        self._vacate(seat, Reason.PERIODIC if back_up else None, stays_queued=True)
        self._register_again(seat.sequence)
        self._waiting[seat.sequence] = None
        self._waiting.move_to_end(seat.sequence, last=False)

    def _vacate(self, seat: Seat, reason: Reason | None, *, stays_queued: bool = False) -> None:
        self._placement.leave(seat, reason, stays_queued=stays_queued)
        self.cache.slots.release(seat.slot)
        self.images.release(seat)
        self.cache.release_pages(np.array(seat.pages + seat.duplicate_pages + seat.draft_pages, np.int32))
        self._free_rows.append(seat.row)
        self._decoding.stop(seat)
        self.grouper.vacate(seat.row)
        self._prefilling.pop(seat, None)
        del self._running[seat]
        seat.sequence.seat, seat.quiet_tokens = None, 0

    def _register(self, sequence: Sequence) -> None:
        self._placement.lay_path(sequence)
        self.cache.register(sequence.leaf)

    def _register_again(self, sequence: Sequence) -> None:
        old_leaf = sequence.leaf
        self._register(sequence)
        self.cache.unregister(old_leaf)


def _headroom(sequence: Sequence) -> int:
    return min(_DECODE_HEADROOM, sequence.max_length - 1 - sequence.length)


def _relatives_together(cache: PrefixCache, arrivals: list[Sequence]) -> list[Sequence]:
    """Depth-first order, so that a prefix has served all its users before the next one needs its pages and slot.

    Only sequences that arrived between the same two steps change places, so none is put off for ever.
    """
    first_user: dict[Node, int] = {}
    keys = {
        sequence: [
            *(first_user.setdefault(node, index) for node in filter(cache.shareable, sequence.leaf.path())),
            index,
        ]
        for index, sequence in enumerate(arrivals)
    }
    return sorted(arrivals, key=keys.__getitem__)

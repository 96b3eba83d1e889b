"""Plans the prefill of a step as a walk over the prompt tree.

No sequence is a producer. Sequences that stand at one node hold the same slot and advance together until their paths
part, so any of them can leave at any time. At a fork each branch writes a slot of its own, except the last, which
overwrites the shared one. A fork therefore needs no snapshot slot unless it is to be cached.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from hybridlm.cache import ZERO_SLOT, Node, PrefixCache, Reason
from hybridlm.scheduler.image_planner import ImagePlanner
from hybridlm.scheduler.limits import Counters
from hybridlm.scheduler.loading import state_on_host
from hybridlm.scheduler.misses import note_miss
from hybridlm.scheduler.placement import Placement
from hybridlm.scheduler.plan import NO_PAGE, Plan, Segment
from hybridlm.scheduler.sequence import Seat

type Trim = Callable[[int, int, int], int]
"""From the tokens that could run, the decodes among them and the queued sequences, to the tokens that should."""


@dataclass(slots=True)
class _Run:
    """A segment before it has slots."""

    seats: list[Seat]
    last: Node
    """Only its end is fixed: a later walk may still split the nodes before it."""
    ends: bool = False
    """It has the last token of its one seat."""


class PrefillPlanner:
    def __init__(
        self, cache: PrefixCache, placement: Placement, images: ImagePlanner, counters: Counters, max_new_snapshots: int
    ) -> None:
        self._cache = cache
        self._placement = placement
        self._images = images
        self._counters = counters
        self._max_new_snapshots = max_new_snapshots

    def plan(
        self, plan: Plan, seats: list[Seat], budget: int, lent_slots: int, trim: Trim | None, queued: int = 0
    ) -> list[Node]:
        """Add up to `budget` tokens of the prefilling `seats`, oldest first, to `plan`, and advance the seats.

        Returns the nodes whose snapshots are in lent slots. They must go through the cache's `admit` after the pass.
        """
        self._skip_ahead(seats)
        groups = _group(self._cache, [seat for seat in seats if state_on_host(self._cache, seat) is None])
        if not groups:
            return []
        work = [_work(group) for group in groups]
        if trim is not None:
            ready, decodes = min(budget, sum(work)), len(plan.decodes)
            if (trimmed := trim(decodes + ready, decodes, queued) - decodes) > 0:
                budget = trimmed
        checkpoints: list[Node] = []
        walks = [
            self._walk(group, share, checkpoints)
            for group, share in zip(groups, _share_budget(work, budget), strict=True)
            if share
        ]
        # Evict before any slot is handed out, so that none is both read and reused in this step.
        kept, overflow = self._choose(checkpoints, lent_slots)
        kept.update(overflow)
        self._counters.snapshots_skipped += sum(node.label.marked for node in checkpoints if node not in kept)

        trees: dict[object, list[_Run]] = defaultdict(list)
        for runs in walks:
            first = runs[0].seats[0]
            # Walks from one slot may run side by side only if none of them will overwrite it.
            trees[first if first.slot in (ZERO_SLOT, first.node.snapshot) else first.slot] += runs
        for runs in trees.values():
            plan.trees.append([self._commit(plan, run, kept) for run in _join(runs, kept)])
            for seat in (run.seats[0] for run in runs if run.ends):
                (plan.sampled if seat.sequence.draws else plan.scored).append(seat)
        return overflow

    def _skip_ahead(self, seats: list[Seat]) -> None:
        """Move each seat to the deepest state on its path: a snapshot, or the state where another seat stands."""
        standing = {seat.node: seat.slot for seat in seats}
        moves = []
        for seat in seats:
            for node in reversed([seat.node, *seat.sequence.within_reach(seat.remaining_path())]):
                slot = self._cache.slot_at(node)
                if slot is not None or (slot := standing.get(node)) is not None:
                    self._cache.slots.retain(slot)
                    moves.append((seat, node, slot))
                    break
        hits = {(id(seat.sequence.computed), node): node.end - seat.position for seat, node, _ in moves}
        for seat, node, slot in moves:
            self._cache.slots.release(seat.slot)
            if node is not seat.node:  # the completions of a request count as one hit
                self._arrive(node, slot, hits.pop((id(seat.sequence.computed), node), 0))
            seat.node, seat.position, seat.slot = node, node.end, slot

    def _arrive(self, node: Node, slot: int, tokens_skipped: int) -> None:
        if slot == self._cache.slot_at(node):
            self._counters.device_hit_tokens += tokens_skipped
            self._cache.rerank([node])
        elif (node.label.marked or node.reservations) and node in self._cache.forest:
            # The checkpoint was asked for after another sequence had stopped here, so no walk will reach it.
            if self._cache.admit([node], in_use=[node]):
                self._cache.keep(node, slot)
            else:
                self._counters.snapshots_skipped += 1

    def _walk(self, group: list[Seat], budget: int, checkpoints: list[Node]) -> list[_Run]:
        """Depth first through the group's paths. Adds the nodes that should get a snapshot to `checkpoints`."""
        runs = []
        origin = group[0].node
        stack = [(group, origin, max((node.end for node in origin.path() if node.has_state), default=0))]
        while stack and budget:
            seats, node, last_checkpoint = stack.pop()
            run = _Run(seats, node)
            runs.append(run)
            while budget:
                child = seats[0].next_node(node)
                if child is None:
                    run.ends = True
                    budget -= 1
                    break
                node = run.last = child if len(child.tokens) <= budget else child.split(budget)
                budget -= len(node.tokens)
                branches = _branches(seats, node)
                if node.snapshot is not None or node in checkpoints:  # a sequence that scores could not skip to it
                    last_checkpoint = node.end
                if last_checkpoint != node.end and self._placement.wants_snapshot(node, branches, last_checkpoint):
                    checkpoints.append(node)
                    last_checkpoint = node.end
                elif len(branches) == 1:
                    continue
                stack += [(branch, node, last_checkpoint) for branch in reversed(branches)]
                break
        return runs

    def _choose(self, checkpoints: list[Node], lent_slots: int) -> tuple[set[Node], list[Node]]:
        """Those that win a slot, and those that borrow one."""
        reserved = [node for node in checkpoints if node.reservations]
        others = [node for node in checkpoints if not node.reservations]
        others.sort(key=lambda node: (node.waiting > 0, node.label.marked, node.label.reason), reverse=True)
        in_use = {node for node in others if node.label.marked or node.label.reason is not Reason.PERIODIC}
        kept = self._cache.admit(reserved + others[: self._max_new_snapshots], in_use)
        return kept, [node for node in others if node not in kept][:lent_slots]

    def _commit(self, plan: Plan, run: _Run, kept: set[Node]) -> Segment:
        """Give a run its slots and pages, and move its seats to its end. The work counts for the oldest seat."""
        first = run.seats[0]
        start, read_slot = first.position, first.slot
        write_slot = self._cache.slots.for_writing(read_slot, len(run.seats))
        note_miss(self._cache, first.sequence, start)
        tokens, pages = [], []
        nodes = run.last.path(after=start)
        matched = [node for node in nodes if node.written]
        if matched and self._cache.shareable(matched[-1]):  # a few opening tokens in common are no loss
            self._counters.reuse_lost_tokens += sum(len(node.tokens) for node in matched)
        for node in nodes:
            unwritten = self._cache.pages_to_write(node)
            tokens.append(node.tokens)
            pages.append(np.full(len(node.tokens), NO_PAGE, np.int32) if unwritten is None else unwritten)
        if run.ends:
            tokens.append(np.array(first.sequence.tokens[-1:], np.int64))
            pages.append(np.array(first.pages, np.int32))
        end = start + sum(map(len, tokens))
        if not run.ends and run.last in kept and run.last.snapshot is None:
            self._cache.keep(run.last, write_slot)
        for seat in run.seats:
            seat.node, seat.position, seat.slot = run.last, end, write_slot
        first.prefilling = not run.ends
        first.sequence.computed[start:end] = True
        samples = run.ends and first.sequence.draws
        # After a preemption, the last token is one of the answer that the model has not seen yet. That is decode.
        prefilled = end - start - (samples and end > len(first.sequence.computed))
        self._counters.prefill_tokens += prefilled
        first.sequence.cost.prefill_tokens += prefilled
        images = self._images.inputs(plan, first, start, end)
        queries = []
        for sequence in {id(seat.sequence.queries): seat.sequence for seat in run.seats}.values():
            for position, query in sequence.open_queries(start, end):
                query.planned = True
                queries.append((position - start, query))
        inputs = np.concatenate(tokens), np.concatenate(pages)
        return Segment(*inputs, first.row, start, read_slot, write_slot, samples, images, queries)


def _join(runs: list[_Run], kept: set[Node]) -> list[_Run]:
    """Join the runs that only a checkpoint kept apart, where that checkpoint got no slot."""
    return [
        run
        for run, following in zip_longest(runs, runs[1:])
        if following is None or following.seats != run.seats or run.last in kept
    ]


def _group(cache: PrefixCache, seats: list[Seat]) -> list[list[Seat]]:
    """Seats that stand together and are headed for the same shareable node."""
    groups: dict[object, list[Seat]] = defaultdict(list)
    for seat in seats:
        meeting = next(filter(cache.shareable, seat.remaining_path()), seat)
        groups[seat.node, meeting].append(seat)
    return list(groups.values())


def _branches(seats: list[Seat], node: Node) -> list[list[Seat]]:
    branches: dict[Node | Seat, list[Seat]] = defaultdict(list)
    for seat in seats:
        branches[seat.next_node(node) or seat].append(seat)
    return list(branches.values())


def _work(group: list[Seat]) -> int:
    return len(group) + sum(len(node.tokens) for node in {node for seat in group for node in seat.remaining_path()})


def _share_budget(work: list[int], budget: int) -> list[int]:
    """Half goes to the oldest group, so that none starves, and the rest to those with the least work left."""
    shares = [0] * len(work)
    shares[0] = min(work[0], (budget + 1) // 2)
    budget -= shares[0]
    for index in sorted(range(len(work)), key=lambda index: work[index] - shares[index]):
        extra = min(work[index] - shares[index], budget)
        shares[index] += extra
        budget -= extra
    return shares

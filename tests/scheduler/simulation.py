"""The real scheduler and cache over a stand-in device, whose state is a hash of the tokens consumed."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import reduce
from itertools import accumulate

import numpy as np

from hybridlm import SamplingParams
from hybridlm.cache import ZERO_SLOT
from hybridlm.cache.host_tier import HostBudget
from hybridlm.cache.transfers import Install, Offload
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.request import Request
from hybridlm.engine.scoring import CandidateTrie
from hybridlm.inputs import TokenizedPrompt
from hybridlm.inputs.images import ImageSpan
from hybridlm.runner.row_settings import TokenRules
from hybridlm.scheduler import NO_PAGE, Decode, Limits, Query, Scheduler, Sequence
from hybridlm.scheduler.grouping import max_members
from hybridlm.scheduler.image_layout import cache_keys
from hybridlm.scheduler.loading import LOAD_BYTES_PER_STEP

POISON = 99
"""A token that acts as NaN does: it spoils its whole segment, and whatever reads that."""
NAN = "nan"
PAGE_BYTES = LOAD_BYTES_PER_STEP // 50  # so that a load takes several steps
STATE_PAGES = 10


def consume(state, token):
    return NAN if NAN in (state, token) or token == POISON else hash((state, int(token)))


def next_token(state):
    return state % 7


def logprob(state, token):
    return math.nan if state == NAN else -(hash((state, token)) % 1000)


def expected_scores(prompt, candidate):
    state = reduce(consume, prompt, 0)
    return [
        logprob(before, token)
        for before, token in zip(accumulate(candidate, consume, initial=state), candidate, strict=False)
    ]


def expected_output(prompt, count):
    state, output = 0, []
    for token in prompt:
        state = consume(state, token)
    while len(output) < count and state != NAN:
        output.append(next_token(state))
        state = consume(state, output[-1])
    return output


class StandInDevice:
    def __init__(self, ring_length, stateless=False):
        self.stateless = stateless
        self.ring_length = ring_length
        self.rings = {}
        self.slots = {ZERO_SLOT: 0}
        self.pages = {}
        self.embeddings = {}
        self.table = {}
        self.last_tokens = {}
        self._order = random.Random(0)

    def run(self, plan):
        """Returns each sampled row's token, or NAN, and leaves the answers to the plan's queries in `answers`."""
        for transfer in plan.transfers:
            self._transfer(transfer)
        for seat, pages in plan.admitted:
            self.table[seat.row] = pages.tolist()
        for image, rows in plan.encodes:
            self.embeddings.update(zip(rows.tolist(), cache_keys([], [ImageSpan(0, image)]), strict=True))
        if plan.runs:
            return self._verify(plan)
        work = [[segment] for segment in plan.decodes] + plan.trees
        self._order.shuffle(work)  # trees are promised to be independent
        written, reads, asked = [], [], []
        for tree in work:
            for item in tree:
                if isinstance(item, Decode):
                    self.table[item.row][item.position :] = [item.page]
                    tokens, pages, samples = [self.last_tokens[item.row]], [item.page], True
                    read_slot, write_slot = item.slot, item.slot
                else:
                    tokens, pages, samples = self._inputs(item), item.pages.tolist(), item.samples
                    read_slot, write_slot = item.read_slot, item.write_slot
                assert tokens, "a segment of no tokens"
                state = self._state(read_slot, getattr(item, "ring_row", 0), getattr(item, "ring_count", 0))
                if self.stateless and (read_slot == ZERO_SLOT or isinstance(item, Decode)) and item.position:
                    state, _ = self.pages[self.table[item.row][item.position - 1]]
                queries = getattr(item, "queries", ())
                for index, (token, page) in enumerate(zip(tokens, pages, strict=True)):
                    state = consume(state, token)
                    seen = item.row, item.position + index + 1, NAN if POISON in tokens else state
                    asked += [(query, *seen) for place, query in queries if place == index]
                    if page != NO_PAGE:
                        self.pages[page] = (NAN if POISON in tokens or state == NAN else state, token)
                        written.append(page)
                if isinstance(item, Decode) and item.ring_count + 1 < self.ring_length:
                    self.rings[item.ring_row, item.ring_count] = tokens[0]
                else:
                    self.slots[write_slot] = state
                reads.append((item.row, item.position + len(tokens), state, samples))
        assert len(written) == len(set(written)), "two tokens wrote one page"
        self._check_groups(plan)

        self.answers = [
            (query, NAN if self._attend(row, length, state) == NAN else state) for query, row, length, state in asked
        ]
        for row, length, state, samples in reads:
            if self._attend(row, length, state) == NAN or state == NAN:
                state = NAN
            if samples:
                self.last_tokens[row] = NAN if state == NAN else next_token(state)
        return [self.last_tokens[seat.row] for seat in plan.sampled]

    def _verify(self, plan):
        """Returns for each run what is drawn after each of its tokens."""
        draws, self.answers = [], []
        pages = [page for run in plan.runs for page in run.pages]
        assert len(pages) == len(set(pages)) and not plan.trees
        for decode, run in zip(plan.decodes, plan.runs, strict=True):
            assert run.tokens[0] == self.last_tokens[decode.row]
            state, count = self._state(decode.slot, decode.ring_row, decode.ring_count), decode.ring_count
            if self.stateless:
                state, _ = self.pages[self.table[decode.row][decode.position - 1]]
            elif run.next_ring_row != decode.ring_row:
                self.slots[decode.slot], count = state, 0
            assert self.stateless or count + len(run.tokens) < self.ring_length
            self.table[decode.row][decode.position :] = run.pages
            draws.append([])
            for offset, (token, page) in enumerate(zip(run.tokens, run.pages, strict=True)):
                state = consume(state, token)
                self.pages[page], self.rings[run.next_ring_row, count + offset] = (state, token), token
                attended = self._attend(decode.row, decode.position + offset + 1, state)
                draws[-1].append(NAN if attended == NAN else next_token(state))
        self._check_groups(plan)
        runs = [(each.row, each.position, len(run.tokens)) for each, run in zip(plan.decodes, plan.runs, strict=True)]
        self._check_cover(plan.run_groups, runs, spare_members=sum(length for *_, length in runs))
        return draws

    def _check_groups(self, plan):
        runs = [(decode.row, decode.position, 1) for decode in plan.decodes]
        runs += [(segment.row, segment.position, len(segment.tokens)) for segment in plan.segments]
        self._check_cover(plan.groups, runs)
        assert len(plan.groups) <= sum(length for *_, length in runs)

    def _check_cover(self, groups, runs, spare_members=0):
        """A query must find its own pages in its groups, and the tokens of a segment must all have the same groups."""
        owners = [run for run in runs for _ in range(run[2])]
        covered = [0] * len(owners)
        for queries, row, first, stop in groups:
            for (own_row, position, length), count in Counter(owners[query] for query in queries).items():
                assert count == length and stop <= position
                assert self.table[own_row][first:stop] == self.table[row][first:stop]
            for query in queries:
                assert covered[query] == first
                covered[query] = stop
        assert sum(len(group.queries) for group in groups) <= max_members(len(owners)) + spare_members

    def _inputs(self, segment):
        """An image's tokens come from the embedding pool, where they are stored as their keys."""
        tokens = np.maximum(segment.tokens, 0).tolist()
        rows = [-1] * len(tokens) if segment.images is None else segment.images.embedding_rows.tolist()
        return [token if row < 0 else self.embeddings[row] for token, row in zip(tokens, rows, strict=True)]

    def _state(self, slot, row, ring_count):
        state = self.slots[slot]
        for entry in range(ring_count):
            state = consume(state, self.rings[row, entry])
        return state

    def _transfer(self, transfer):
        if not isinstance(transfer, Offload | Install):
            self.slots[transfer.write_slot] = self._state(transfer.read_slot, transfer.ring_row, transfer.ring_count)
            return
        block, indices = transfer.block, transfer.indices.tolist()
        pool = self.slots if block.kind == "slot" else self.pages
        if isinstance(transfer, Install):
            pool.update(zip(indices, block.data, strict=True))
        elif block.references or block.awaited:
            block.data = [pool[index] for index in indices]

    def _attend(self, row, length, state):
        """Each page must hold what this row's own history would have put there."""
        history = 0
        for page in self.table[row][:length]:
            content, token = self.pages[page]
            if content == NAN:
                return NAN
            history = consume(history, token)
            assert content == history, "a page of another prefix"
        assert state in (history, NAN), "pages and state stand for different tokens"
        return history


class Simulation:
    """Keeps one step in flight, as the engine does, and checks the accounts after each."""

    def __init__(
        self, *, seqs=8, budget=512, pages=4096, snapshots=8, boundaries=False, interval=0, ring=0, host=0,
        embeddings=0, stateless=False, drafts=0,
    ):  # fmt: skip
        """`host` counts in pages, and a state takes as much as STATE_PAGES of them."""
        budget_on_host = HostBudget(host * PAGE_BYTES, PAGE_BYTES, STATE_PAGES * PAGE_BYTES)
        self.limits = Limits(
            pages, seqs, budget, pages, snapshots, boundaries, interval, ring, budget_on_host, embeddings
        )
        if drafts:
            self.limits = replace(self.limits, max_drafts=drafts, ring_length=max(ring, drafts + 2))
        if stateless:
            unused = {"num_snapshot_slots": 0, "reserves_boundaries": False, "snapshot_interval": 0, "ring_length": 0}
            self.limits = replace(self.limits, host=budget_on_host._replace(slot_bytes=0), stateless=True, **unused)
        self.scheduler = Scheduler(self.limits)
        self.counters = self.scheduler.counters
        self.device = StandInDevice(self.limits.ring_length, stateless)
        self.open = {}
        self.finished = []
        self.failed = []
        self.stop_token = None
        self.trim = None
        self.choose_drafts = None
        self.waits_for_drafts = lambda: False
        self._runs = []
        self.calls = {}
        self.prompts_scored = 0
        self._in_flight, self._scoring = [], ([], [])

    def add(self, prompt, max_tokens=3, **options):
        computed = np.zeros(len(prompt), bool)
        sequence = Sequence(
            list(prompt), len(prompt) + max_tokens, computed, **{"boundary": len(prompt) - 1, **options}
        )
        self.scheduler.add(sequence)
        self.open[sequence] = expected_output(prompt, max_tokens)
        return sequence

    def add_with_prompt_scores(self, prompt, start, n=1, **options):
        queries = [Query.ranking(token, 0) for token in prompt[start:]]
        return [self.add(prompt, queries=queries, has_siblings=n > 1, **options) for _ in range(n)]

    def score(self, prompt, candidates, *, private=False, **options):
        tokenized = TokenizedPrompt(prompt, **{"boundary": len(prompt) - 1 or None, **options})
        model = ModelInfo(None, 100, frozenset(), self.limits.max_model_len, 0, not private, str)
        rules = TokenRules(SamplingParams(), frozenset(), 100)
        call = Request("", tokenized, rules, model, candidates=[CandidateTrie(candidates)])
        for sequence in call.sequences:
            self.scheduler.add(sequence)
            self.open[sequence] = call
        self.calls[call] = [expected_scores(prompt, candidate) for candidate in candidates]
        return call

    def abort(self, sequence, answered=False):
        self.scheduler.remove(sequence, answered=answered)
        del self.open[sequence]

    def step(self):
        waited = self._runs or self.waits_for_drafts()
        if waited:
            self._take_in([], ([], []))
        plan = self.scheduler.schedule(self.trim, self.choose_drafts if waited else None)
        assert plan or plan.prefetch or self._in_flight or self._scoring[0] or not self.open, "no progress"
        self._check_sizes(plan)
        results = list(zip(plan.sampled, self.device.run(plan), strict=True))
        if plan.runs:
            self._runs = list(zip(results, plan.runs, strict=True))
        else:
            self._take_in(results, (plan.scored, self.device.answers))
        self.check_accounts()
        return plan

    def _take_in(self, in_flight, scoring):
        previous, self._in_flight = self._in_flight, in_flight
        (scored, answers), self._scoring = self._scoring, scoring
        for query, state in answers:
            for token in query.logprobs:
                query.answer(token, logprob(state, token))
        broken = [seat for (seat, draws), run in self._runs if seat.current and not self._take_run(seat, run, draws)]
        self._runs = []
        for seat, token in [(seat, token) for seat, token in previous if seat.current]:
            if token != NAN and self._take_prompt_scores(seat):
                self.scheduler.accept(seat, token)
                self._check_output(seat.sequence)
            else:
                broken.append(seat)
        for sequence in self.scheduler.reject(broken + self._take_scores(scored)):
            assert POISON in sequence.tokens, "a sound sequence failed"
            self.failed.append(sequence)
            self.abort(sequence)

    def _take_run(self, seat, run, draws):
        """False if a draw that counts is NAN."""
        for token, draft in zip(draws, [*run.tokens[1:], None], strict=True):
            if token != NAN:
                self.scheduler.accept(seat, token)
                self.device.last_tokens[seat.row] = token
                self._check_output(seat.sequence)
            if token != draft or not seat.current:
                break
        if seat.current:
            self.scheduler.end_run(seat)
        return token != NAN

    def drain(self):
        for _ in range(20_000):
            if not self.open:
                return
            self.step()
        raise AssertionError("the sequences never finish")

    def assert_nothing_is_held(self):
        self.scheduler.reset_prefix_cache()
        cache = self.scheduler.cache
        assert cache.pages.num_free == cache.num_available_pages == cache.pages.capacity
        assert cache.slots.num_free == cache.slots.capacity
        assert (cache.num_snapshots, cache.host.bytes_used, cache.forest.roots) == (0, 0, {})
        assert self.scheduler.images.embeddings.rows.num_free == self.limits.embedding_rows

    def check_accounts(self):
        cache = self.scheduler.cache
        seats = [sequence.seat for sequence in self.open if sequence.seat]
        roots = {*cache.forest.roots.values(), *(sequence.leaf.root for sequence in self.open)}
        nodes = [node for root in roots for node in root.descendants()]
        users = Counter(node for sequence in self.open for node in (sequence.leaf.root, *sequence.leaf.path()))
        pins = Counter(node for seat in seats for node in seat.sequence.leaf.path())
        for node in nodes:
            assert (node.users, node.pins) == (users[node], pins[node])
            assert node.users or node.children or node.has_state or node.pages is not None, "a node that nothing needs"
            assert node.snapshot is None or node.written
            assert node.pages is None or node.parent.parent is None or node.parent.pages is not None

            assert node.children_with_pages == sum(child.pages is not None for child in node.children.values())
            assert node.reservations == sum(seat.sequence.boundary_node is node for seat in seats)
        self._check_host([node for node in nodes if node.parent])
        self._check_embeddings(seats)

        own = [page for seat in seats for page in seat.pages + seat.duplicate_pages + seat.draft_pages]
        held = own + [page for node in nodes if node.pages is not None for page in node.pages.tolist()]
        assert sorted(held + cache.pages._stack[: cache.pages.num_free].tolist()) == list(range(cache.pages.capacity))
        assert cache.num_available_pages == cache.pages.capacity - len(own) - sum(len(node.tokens) for node in pins)

        snapshots = [node.snapshot for node in nodes if node.snapshot is not None]
        unreserved = sum(node.snapshot is not None and not node.reservations for node in nodes)
        assert unreserved == cache.num_snapshots <= self.limits.num_snapshot_slots
        references = Counter(snapshots + [seat.slot for seat in seats if seat.slot != ZERO_SLOT])
        assert all(cache.slots.references(slot) == references[slot] for slot in range(self.limits.num_slots))
        assert cache.slots.num_free == cache.slots.capacity - len(references)

    def _check_embeddings(self, seats):
        cache = self.scheduler.images.embeddings
        holders = Counter(embedding for seat in seats for embedding in set(seat.embeddings.values()))
        assert not any(seat.embeddings for seat in seats if not seat.prefilling)
        assert all(embedding.holders == holders[embedding] for embedding in (*holders, *cache._idle))
        used = [row for embedding in (*holders, *cache._idle) for row in embedding.rows.tolist()]
        assert sorted(used + cache.rows._stack[: cache.rows.num_free].tolist()) == list(range(cache.rows.capacity))

    def _check_host(self, nodes):
        for node in nodes:
            below = sum(child.host.num_states for child in node.children.values())
            assert node.host.num_states == below + (node.host.state is not None)
            assert node.written or node.host.extents or not node.host.num_states, "a state without its pages"
            assert node.host.num_states or not node.host.extents, "pages without a state"
        blocks = Counter(extent.block for node in nodes for extent in node.host.extents or ())
        assert all(block.references == count for block, count in blocks.items())
        states = self.limits.host.slot_bytes * sum(node.host.state is not None for node in nodes)
        assert PAGE_BYTES * sum(block.size for block in blocks) + states == self.scheduler.cache.host.bytes_used
        assert self.scheduler.cache.host.bytes_used <= self.limits.host.capacity

    def _take_prompt_scores(self, seat):
        queries, tokens = [*seat.sequence.queries], seat.sequence.tokens
        if queries and (accepted := self.scheduler.accept_scores(seat)):
            expected = expected_scores(tokens[: -len(queries)], tokens[-len(queries) :])
            assert [value for query in queries for value in query.logprobs.values()] == expected
            self.prompts_scored += 1
        return not queries or accepted

    def _take_scores(self, seats):
        broken = [seat for seat in seats if seat.current and not self.scheduler.accept_scores(seat)]
        for seat in [seat for seat in seats if seat.current and seat not in broken]:
            call = self.open[seat.sequence]
            seat.sequence.finish_reason = "length"
            call.num_unfinished -= 1
            self.abort(seat.sequence)
            if not call.num_unfinished:
                assert [score.token_logprobs for score in call.scores()] == self.calls[call]
        return broken

    def _check_output(self, sequence):
        output = sequence.tokens[len(sequence.computed) :]
        assert output == self.open[sequence][: len(output)]
        if len(sequence.tokens) == sequence.max_length or output[-1] == self.stop_token:
            self.finished.append(sequence)
            self.abort(sequence, answered=True)

    def _check_sizes(self, plan):
        segments = plan.segments
        assert len(plan.decodes) + sum(len(s.tokens) for s in segments) <= self.limits.max_num_batched_tokens
        assert len(segments) <= self.limits.max_segments
        assert len(plan.groups) <= self.limits.max_num_seqs and len(plan.run_groups) <= 2 * len(plan.runs)
        assert len(plan.decodes) + len({s.write_slot for s in segments}) <= self.limits.max_slots_written
        assert len(plan.decodes) + len(plan.trees) <= self.limits.max_num_seqs


def cached_tokens(sequence):
    return int((~sequence.computed).sum())

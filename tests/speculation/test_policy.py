"""How many drafts a step verifies, by batch size and recent acceptance."""

import random

import numpy as np
import pytest

from hybridlm.loading.narrowing import narrow_while_loading
from hybridlm.loading.weights import stored_share
from hybridlm.scheduler import Plan, Seat, Sequence
from hybridlm.scheduler.plan import FROM_DRAFT_LAYER
from hybridlm.speculation.config import SpeculativeConfig
from hybridlm.speculation.drafter import Drafter
from hybridlm.speculation.policy import Costs, Sizes, choose_lengths
from hybridlm.speculation.sources import Proposal
from tests.engine.support import released_shapes

GPU = Costs.estimate(4_200_000_000, 750_000_000, on_gpu=True), Sizes([5, 40, 160, 256], 256)
CPU = Costs.estimate(750_000_000, 275_000_000, on_gpu=False), Sizes([5, 10, 20, 32], 32)


def lengths(machine, chances, token=FROM_DRAFT_LAYER, pages=1000):
    return choose_lengths([Proposal([token] * 4, [chance] * 4) for chance in chances], pages, *machine)


def seat_of(tokens):
    sequence = Sequence(tokens, 10**6, np.zeros(len(tokens), bool))
    return Seat(sequence, 0, None, [])


def drafter_for(machine, method):
    costs, sizes = machine
    return Drafter(SpeculativeConfig(method), costs, lambda: sizes)


def test_drafts_get_shorter_as_the_batch_grows():
    means = [np.mean(lengths(GPU, [0.85] * rows)) for rows in (1, 32, 128, 250)]
    assert means == sorted(means, reverse=True) and (means[0], means[-1]) == (4, 0) and 0 < means[2] < 4


def test_drafts_cost_a_gpu_more_beside_weights_that_it_reads_faster():
    model, _ = released_shapes("0.8B", "bfloat16")
    assert stored_share(model, None) == 1
    narrow_while_loading(model, "int8", 1, "pallas")
    assert stored_share(model) == pytest.approx(0.5, abs=0.005)

    narrow = Costs.estimate(4_200_000_000, 750_000_000, on_gpu=True, stored_shares=(0.25, 1)), GPU[1]
    assert narrow[0].per_token > 3 * GPU[0].per_token and narrow[0].draft > 3 * GPU[0].draft
    assert sum(lengths(narrow, [0.7] * 32)) < sum(lengths(GPU, [0.7] * 32))


@pytest.mark.parametrize("machine", [GPU, CPU])
def test_drafts_get_shorter_as_fewer_are_accepted(machine):
    chosen = [lengths(machine, [chance])[0] for chance in (0.99, 0.7, 0.5, 0.3, 0.05)]
    assert chosen == sorted(chosen, reverse=True) and (chosen[0], chosen[-1]) == (4, 0)


def test_the_likeliest_drafts_get_the_room_and_the_pages():
    assert lengths(CPU, [0.01, 0.99], token=7) in ([0, 3], [4, 4])  # padding is free
    assert lengths(GPU, [0.2, 0.99], token=7, pages=3) == [0, 3]
    assert lengths(GPU, [0.99], pages=0) == [0]


@pytest.mark.parametrize("machine", [GPU, CPU])
def test_a_useless_draft_layer_is_rarely_tried_and_is_used_again_once_it_is_right(machine):
    drafter, seat, (costs, _), rng = drafter_for(machine, "mtp"), seat_of([1]), machine, random.Random(0)

    def cost_of_a_token(chance, steps):
        spent = tokens = 0
        for _ in range(steps):
            (drafts,) = drafter.choose({seat: 4}, 100, {}) or [[]]
            accepted = next((index for index in range(len(drafts)) if rng.random() >= chance), len(drafts))
            drafter.source.record(drafts, accepted)
            drafter.note(Plan())
            spent += costs.of_runs(5, 1, len(drafts)) if drafts else 1
            tokens += 1 + accepted
        return spent / tokens

    assert 1 < cost_of_a_token(0, 500) < 1.04
    assert cost_of_a_token(0.95, 500) < 0.8


@pytest.mark.parametrize(
    ("method", "forced", "drafts"),
    [("ngram", [3], [3, 4, 5, 6]), ("ngram", [9, 9], [9, 9]), ("mtp", [9], [9, *[FROM_DRAFT_LAYER] * 3])],
)
def test_forced_tokens_come_first(method, forced, drafts):
    drafter, seat = drafter_for((Costs(0, 0, 0), GPU[1]), method), seat_of([1, 2, 3, 4, 5, 6, 1, 2])
    drafter.source.start(seat.sequence)
    assert drafter.choose({seat: 4}, 100, {seat.sequence: forced}) == [drafts]


def test_forced_tokens_are_given_up_if_the_model_spells_them_otherwise():
    drafter, seat = drafter_for(CPU, "ngram"), seat_of([1, 2])
    drafter.source.start(seat.sequence)
    tries = 0
    while drafts := drafter.choose({seat: 4}, 100, {seat.sequence: [9]}):
        drafter.record(seat.sequence, drafts[0], 0)
        assert (tries := tries + 1) < 5
    assert tries

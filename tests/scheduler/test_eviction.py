"""Which states stay when slots are short."""

import pytest

from benchmarks import traces
from tests.prompts import tokens
from tests.scheduler.simulation import Simulation, cached_tokens


def run(sim, prompt, **options):
    sequence = sim.add(prompt, **options)
    sim.drain()
    return cached_tokens(sequence)


def test_a_long_prefix_outlasts_newer_short_ones_but_not_for_ever():
    for short_prompts, expected in ((8, 499), (140, 0)):
        sim = Simulation(snapshots=3, boundaries=True)
        run(sim, tokens(500, 0))
        for seed in range(1, 1 + short_prompts):
            run(sim, tokens(20, seed))
        assert run(sim, tokens(500, 0)) == expected


def test_the_latest_prompt_hits_even_when_the_cache_is_full_of_longer_ones():
    sim = Simulation(snapshots=2, boundaries=True)
    for seed, length in enumerate((500, 500, 10)):
        run(sim, tokens(length, seed))
    assert run(sim, tokens(10, 2)) == 9


@pytest.mark.parametrize("pages", [4096, 400])
def test_a_marked_snapshot_outlives_speculative_ones(pages):
    sim = Simulation(snapshots=2, boundaries=True, interval=50, pages=pages)
    run(sim, tokens(12, 0), checkpoints=(10,))
    for seed in range(1, 20):
        run(sim, tokens(200, seed))
    assert run(sim, [*tokens(10, 0), 1]) == 10


def test_the_questions_on_a_document_do_not_push_out_its_fork():
    sim = Simulation(snapshots=1, boundaries=True, seqs=4)
    for seed in range(1, 30):
        sim.add(tokens(100, 0) + tokens(20, seed))
    sim.drain()
    assert sim.counters.prefill_tokens == 100 + 29 * 20
    assert run(sim, [*tokens(100, 0), 1]) == 100


def test_a_turn_that_several_follow_ups_start_from_stays():
    sim = Simulation(snapshots=4, boundaries=True)
    history = tokens(200, 0)
    run(sim, [*history, 1, 2, 3], boundary=200)
    follow_ups = [[*history, 1, *tokens(20, seed), 1, 2, 3] for seed in range(1, 12)]
    assert [run(sim, prompt, boundary=221) for prompt in follow_ups] == [200] * 11


@pytest.mark.parametrize(("workload", "most"), [("fan-out", 1.02), ("chat", 1.10), ("agent", 1.10)])
def test_traces(workload, most):
    ratios = traces.compare(workload, open_sessions=24)
    assert 1 <= ratios["ample"] <= most < ratios["ample, 528 grid"]
    assert ratios["quarter"] < ratios["quarter, LRU"]
    assert ratios["quarter + host"] <= 1.05 * ratios["ample"]

"""Which states stay when slots are short."""

import pytest

from benchmarks import traces
from tests.grid import grid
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
@pytest.mark.parametrize(("open_sessions", "per_place"), grid(quick=[(8, 2)], full=[(8, 3), (24, 3)]))
def test_traces(workload, most, open_sessions, per_place, monkeypatch):
    monkeypatch.setattr(traces, "_SESSIONS_PER_PLACE", per_place)
    ratios = traces.compare(workload, open_sessions=open_sessions)
    assert 1 <= ratios["ample"] <= most < ratios["ample, 528 grid"]
    assert ratios["quarter"] < ratios["quarter, LRU"]
    assert ratios["quarter + host"] <= 1.05 * ratios["ample"]


def test_the_backups_of_preempted_questions_do_not_push_out_their_listing():
    sim = Simulation(snapshots=2, boundaries=True, pages=360, seqs=32)
    for seed in range(1, 21):
        sim.add(tokens(300, 0) + tokens(9, seed), max_tokens=40, checkpoints=(300,))
    sim.drain()
    assert sim.counters.preemptions > 0
    assert sim.counters.prefill_tokens < 300 + 20 * (9 + 40)


def test_conversations_that_part_in_one_batch_do_not_outdate_each_other():
    sim = Simulation(snapshots=8, boundaries=True)
    history = tokens(200, 0)
    run(sim, [*history, 1, 2, 3], boundary=200)
    siblings = [sim.add([*history, 1, *tokens(40, seed), 1, 2, 3], boundary=241) for seed in (1, 2)]
    sim.drain()
    assert not any(node.label.superseded for sequence in siblings for node in sequence.boundary_node.path())


def test_a_new_turn_outdates_the_whole_tool_loop_and_a_loop_only_its_earlier_steps():
    sim = Simulation(snapshots=30, boundaries=True)
    history, steps = tokens(100, 0), []
    for seed in range(1, 5):
        steps.append(sim.add([*history, 1, 2, 3], boundary=len(history)))
        sim.drain()
        history = steps[-1].tokens + tokens(40, seed)
    assert [step.boundary_node.label.superseded for step in steps] == [False, True, True, False]
    assert run(sim, [*tokens(100, 0), 1, *tokens(50, 9), 1, 2, 3], boundary=151) == 100
    assert all(step.boundary_node.label.superseded for step in steps)


@pytest.mark.parametrize("snapshots", [0, 2])
def test_checkpoints_that_win_no_slot_go_to_the_host(snapshots):
    sim = Simulation(snapshots=snapshots, boundaries=True, host=10_000, seqs=16)
    for seed in range(6):
        sim.add(tokens(85, seed), checkpoints=(80,))
    sim.drain()
    assert sim.counters.snapshots_skipped == 0
    assert [run(sim, [*tokens(80, seed), 1]) for seed in range(6)] == [80] * 6


@pytest.mark.parametrize(("stateless", "shared"), [(False, 119), (True, 119), (True, 101)])
def test_the_room_that_a_request_needs_does_not_cost_it_its_hit_on_the_host(stateless, shared):
    sim = Simulation(pages=130, snapshots=1, boundaries=True, host=200, stateless=stateless)
    for prompt in ([1] * 120, [2] * 120, [1] * shared + [3] * (120 - shared)):
        sequence = sim.add(prompt, max_tokens=1)
        sim.drain()
    assert cached_tokens(sequence) == sim.counters.host_hit_tokens == shared

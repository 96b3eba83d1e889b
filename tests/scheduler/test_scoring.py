"""What scoring candidates costs. The simulation checks every score."""

import random

import pytest

from tests.prompts import distinct_tokens, tokens
from tests.scheduler.simulation import Simulation


def phrases(count, seed):
    """Of one to five words from a small vocabulary, so that they begin alike at every depth."""
    rng = random.Random(seed)
    words = [tokens(rng.randint(1, 4), seed=index) for index in range(8)]
    return [[token for word in rng.choices(words, k=rng.randint(1, 5)) for token in word] for _ in range(count)]


def score(sim, prompt, candidates, **options):
    sim.check_accounts = lambda: None  # its cost grows with the queue, and the random schedules cover it
    before = sim.counters.prefill_tokens
    call = sim.score(prompt, candidates, **options)
    while sim.open:
        assert not sim.step().decodes
    assert not call.num_unfinished
    return sim.counters.prefill_tokens - before


@pytest.mark.parametrize(("seqs", "snapshots", "prompt_length"), [(4, 4, 200), (2, 3, 5), (32, 2, 200)])
def test_a_thousand_candidates_with_a_handful_of_slots(seqs, snapshots, prompt_length):
    sim = Simulation(seqs=seqs, snapshots=snapshots, boundaries=True, pages=600)
    prompt, candidates = tokens(prompt_length, 50), phrases(1000, seed=1)
    assert score(sim, prompt, candidates) <= 1.02 * distinct_tokens(prompt + each for each in candidates)
    sim.assert_nothing_is_held()


@pytest.mark.parametrize("prompt_length", [1, 5, 100])
def test_with_room_it_is_one_step_and_no_last_token_runs(prompt_length):
    sim = Simulation(seqs=32, snapshots=0)
    prompt, candidates = tokens(prompt_length, 50), phrases(30, seed=2)
    assert score(sim, prompt, candidates) == distinct_tokens(prompt + each[:-1] for each in candidates)
    assert sim.counters.steps == 1


def test_a_second_call_hits_the_prompt_but_skips_no_query():
    sim = Simulation(boundaries=True, interval=50, snapshots=100)
    prompt, candidates = tokens(100, 50), phrases(5, seed=3)
    first = score(sim, prompt, candidates)
    assert score(sim, prompt, candidates) == first - 99

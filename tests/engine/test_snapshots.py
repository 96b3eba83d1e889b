"""The snapshots that nobody asks for: boundaries, answers, periodic ones and branch points."""

import pytest

from tests.engine.support import RING, cached, continuation, fill_pools_with_nan, generate, greedy
from tests.prompts import tokens


def test_a_repeat_and_an_extension_of_a_plain_prompt_hit_at_no_extra_pass(make_llm, oracle):
    llm = make_llm(reserves_boundaries=True)
    prompts = tokens(9, 1), tokens(9, 1), tokens(30, 1), [*tokens(8, 1), 5, 6], tokens(8, 1)
    results = [generate(llm, [ids], greedy(1))[0] for ids in prompts]
    assert cached(results) == [0, 8, 9, 8, 0]  # the answer's snapshot has consumed the whole prompt
    assert llm.stats().steps == 5
    oracle.assert_right(results)


def test_a_boundary_has_a_slot_of_its_own_while_its_request_runs(make_llm, oracle):
    llm = make_llm(reserves_boundaries=True, num_snapshot_slots=0, snapshot_interval=3)
    stream = llm.stream({"prompt_token_ids": tokens(20, 1)}, greedy(30))
    next(stream)
    results = generate(llm, [tokens(25, 1)])
    stream.close()
    results += generate(llm, [tokens(26, 1)])
    assert cached(results) == [19, 0]
    oracle.assert_right(results)


@pytest.mark.parametrize("ring", [0, RING])
@pytest.mark.parametrize("ends_by", ["length", "stop"])
def test_the_end_of_an_answer_hits_at_every_ring_offset(make_llm, backend, oracle, ring, ends_by):
    llm = make_llm(backend, ring=ring)
    fill_pools_with_nan(llm)
    for length in range(1, RING + 3):
        params = greedy(length)
        if ends_by == "stop":
            params = greedy(30, min_tokens=length - 1, stop_token_ids=[7], logit_bias={7: 100, 99: -100})
        steps = llm.stats().steps
        (first,) = generate(llm, [tokens(9, length)], params)
        # The step in flight feeds the model a stop token, but never the last token that max_tokens allows.
        consumed = length - (ends_by == "length")
        assert (first.outputs[0].finish_reason, llm.stats().steps - steps) == (ends_by, 1 + consumed)
        results = generate(llm, [continuation(first, 5, 6)])
        assert cached(results) == [9 + consumed]
        oracle.assert_right(results)


@pytest.mark.parametrize("ring", [0, RING])
def test_periodic_snapshots_in_the_prompt_and_in_the_answer(make_llm, backend, oracle, ring):
    llm = make_llm(backend, ring=ring, snapshot_interval=7, max_num_batched_tokens=5)
    (first,) = generate(llm, [tokens(16, 1)], greedy(28))
    assert llm.stats().steps == 4 + 27
    results = generate(llm, [[*continuation(first)[:position], 5, 6] for position in range(7, 43, 7)], greedy(1))
    assert cached(results) == list(range(7, 43, 7))
    oracle.assert_right([first, *results])


def test_a_branch_point_is_learned_at_its_exact_token(make_llm, oracle):
    llm = make_llm(reserves_boundaries=True)
    results = [generate(llm, [tokens(77, 0) + tokens(9, seed)])[0] for seed in (1, 2, 3)]
    assert cached(results) == [0, 0, 77]
    stats = llm.stats()
    assert (stats.reuse_lost_tokens, stats.device_hit_tokens, stats.host_hit_tokens) == (77, 77, 0)
    oracle.assert_right(results)

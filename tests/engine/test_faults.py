"""The ways in which engines for hybrid models are known to fail, each with a case that would show it."""

import random

import pytest

from tests.engine.support import (
    POISON,
    assert_nothing_is_held,
    cached,
    drain,
    fill_pools_with_nan,
    generate,
    greedy,
    prompt,
)
from tests.grid import grid
from tests.prompts import tokens


def fan_out(prefix_length, count, seed=0):
    return [tokens(prefix_length, seed) + tokens(5, 50 + index) for index in range(count)]


def test_no_slot_keeps_its_last_tenants_state(make_llm, backend, oracle):
    llm = make_llm(backend, max_num_batched_tokens=33)
    fill_pools_with_nan(llm)
    oracle.assert_right(generate(llm, [[101]]))
    fill_pools_with_nan(llm)
    oracle.assert_right(generate(llm, [tokens(32, 1), tokens(150, 2)]))  # the second gets one token of the first step


@pytest.mark.parametrize("pages", range(60, 68))
def test_a_preempted_request_resumes_on_the_right_state(make_llm, oracle, pages):
    llm = make_llm(max_model_len=pages, kv_cache_tokens=pages)
    oracle.assert_right(generate(llm, [prompt(tokens(7, seed), 5) for seed in range(3)], greedy(40)))
    assert llm.stats().preemptions > 0
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("backend", "offset"),  # one more than a bucket gives a full step and then a padded one
    grid(quick=[("xla", -1), ("xla", 0), ("xla", 1), ("pallas", 1)], full=[("pallas", -1), ("pallas", 0)]),
)
def test_padding_touches_no_live_slot(make_llm, backend, oracle, offset):
    buckets = make_llm(backend)._core.runner.buckets
    for length in buckets.tokens:
        llm = make_llm(backend)
        oracle.assert_right(generate(llm, [tokens(length + offset, 1)], greedy(33)))
    for rows in buckets.rows:
        llm = make_llm(backend)
        generate(llm, [prompt(tokens(20, 20), *range(1, 9))])  # every snapshot slot is now in use
        oracle.assert_right(generate(llm, [tokens(3, seed) for seed in range(rows + offset)], greedy(33)))
        results = generate(llm, [[*tokens(position, 20), 7] for position in range(1, 9)])
        assert cached(results) == list(range(1, 9))
        oracle.assert_right(results)


def test_pages_whose_state_is_gone_give_no_hit(make_llm, oracle):
    llm = make_llm(num_snapshot_slots=1)
    first, second = fan_out(60, 2)
    generate(llm, [prompt(first, 60)])
    generate(llm, [prompt(tokens(50, 7), 40)])
    results = generate(llm, [prompt(second, 60)])
    assert (cached(results), llm.stats().reuse_lost_tokens) == ([0], 60)
    oracle.assert_right(results)


def test_a_snapshot_taken_while_others_decode_is_really_written(make_llm, backend, oracle):
    llm = make_llm(backend)
    first, second = fan_out(70, 2)
    llm.engine.add_request("decoding", prompt(tokens(9, 5)), greedy(8))
    for _ in range(3):
        llm.engine.step()
    llm.engine.add_request("prefilling", prompt(first, 70), greedy())
    oracle.assert_right(list(drain(llm).values()))
    results = generate(llm, [second])
    assert cached(results) == [70]
    oracle.assert_right(results)


def test_tails_shorter_than_the_convolution_and_around_a_chunk(make_llm, backend, oracle):
    llm = make_llm(backend)
    generate(llm, [prompt(tokens(50, 0), 41)])
    for tail in (1, 2, 3, 63, 64, 65):
        results = generate(llm, [tokens(41, 0) + tokens(tail, tail)])
        assert cached(results) == [41]
        oracle.assert_right(results)


@pytest.mark.parametrize("length", [40, 41, 90])
def test_a_checkpoint_on_a_steps_last_token(make_llm, backend, oracle, length):
    llm = make_llm(backend, max_num_batched_tokens=40)
    oracle.assert_right(generate(llm, [prompt(tokens(length, 0), 40)]))
    results = generate(llm, [[*tokens(40, 0), 7, 8]])
    assert cached(results) == [min(40, length - 1)]
    oracle.assert_right(results)


def test_forks_a_few_tokens_apart(make_llm, backend, oracle):
    llm = make_llm(backend)
    spine = tokens(90, 0)
    results = generate(llm, [spine, *([*spine[:fork], 7, 8] for fork in (70, 75, 78, 79))])
    assert cached(results) == [0, 70, 75, 78, 79]
    oracle.assert_right(results)


def test_exact_repeats_and_a_strict_prefix(llm, oracle):
    results = [generate(llm, [prompt(tokens(50, 0), 50)])[0] for _ in range(3)]
    results += generate(llm, [tokens(49, 0)]) + generate(llm, [tokens(60, 0)] * 3)
    assert cached(results) == [0, 49, 49, 0, 49, 59, 59]
    oracle.assert_right(results)


def test_non_finite_logits_end_one_request_and_leave_no_entry(make_llm, backend, oracle):
    llm = make_llm(backend)
    (bad,) = generate(llm, [prompt([*tokens(40, 0), POISON, 7, 8], 20, 42)])
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert (llm.stats().kv_tokens_used, llm.stats().snapshot_slots_used) == (0, 0)

    bad, *good = generate(llm, [[*tokens(40, 0), POISON, 7], *fan_out(40, 2), tokens(10, 0), tokens(30, 3)])
    assert bad.outputs[0].finish_reason == "error"
    oracle.assert_right(good)


def test_non_finite_logits_in_decode(llm, oracle):
    bad, good = generate(llm, fan_out(40, 2), [greedy(logit_bias={POISON: 100}), greedy()])
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [POISON])
    oracle.assert_right([good])


@pytest.mark.parametrize("snapshots", [0, 1])
def test_the_smallest_pools_serve_four_times_more_requests_than_slots(make_llm, oracle, snapshots):
    llm = make_llm(max_num_seqs=2, num_snapshot_slots=snapshots, max_model_len=48, kv_cache_tokens=48)
    oracle.assert_right(generate(llm, [prompt(ids, 10, 40) for seed in range(4) for ids in fan_out(40, 3, seed)]))
    assert llm.stats().snapshots_skipped > 0
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("budget", [1, 3])
def test_checkpoints_one_token_apart_under_a_tiny_budget(make_llm, oracle, budget):
    llm = make_llm(max_num_batched_tokens=budget)
    oracle.assert_right(generate(llm, [prompt(tokens(12, 0), 4, 5, 6, 7)]))
    assert llm.stats().steps == 12 // budget + 2
    results = generate(llm, [[*tokens(position, 0), 7] for position in (4, 5, 6, 7)])
    assert cached(results) == [4, 5, 6, 7]
    oracle.assert_right(results)


@pytest.mark.parametrize("how", ["abort", "preempt"])
@pytest.mark.parametrize("after_steps", range(1, 6))
def test_the_consumers_outlive_their_producer(make_llm, oracle, after_steps, how):
    llm = make_llm(max_num_batched_tokens=32)
    for index, ids in enumerate(fan_out(130, 4)):
        llm.engine.add_request(str(index), prompt(ids, 130), greedy())
    for _ in range(after_steps):
        llm.engine.step()
    if how == "abort":
        llm.engine.abort_request("0")
    else:
        llm._core.scheduler._preempt(next(iter(llm._core.scheduler._running)), back_up=False)
    outputs = drain(llm)
    if how == "abort":
        assert outputs.pop("0").outputs[0].finish_reason == "abort"
    oracle.assert_right(list(outputs.values()))
    assert llm.stats().prefill_tokens <= 130 + 5 * 5
    assert_nothing_is_held(llm)


def test_tenants_share_nothing(llm, oracle):
    results = generate(llm, [prompt(tokens(50, 0), 40, cache_salt=salt) for salt in (None, "a", "b")])
    results += generate(llm, [prompt([*tokens(45, 0), 7], cache_salt=salt) for salt in ("c", "a")])
    assert cached(results) == [0, 0, 0, 0, 40]
    oracle.assert_right(results)


@pytest.mark.parametrize("after_steps", range(1, 4))
def test_a_reset_while_a_snapshot_is_pending(make_llm, oracle, after_steps):
    llm = make_llm(max_num_batched_tokens=32)
    first, second = fan_out(70, 2)
    llm.engine.add_request("first", prompt(first, 30, 70), greedy())
    for _ in range(after_steps):
        llm.engine.step()
    llm.reset_prefix_cache()
    results = [*drain(llm).values(), *generate(llm, [second])]
    assert cached(results) == [0, 0]
    oracle.assert_right(results)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("seed", range(4))
def test_overload_with_random_aborts_is_right_and_leaks_nothing(make_llm, oracle, seed):
    rng = random.Random(seed)
    llm = make_llm(
        max_num_seqs=4, max_num_batched_tokens=48, max_model_len=140, kv_cache_tokens=140, num_snapshot_slots=2
    )
    fill_pools_with_nan(llm)
    outputs, aborted = {}, set()
    for index in range(30):
        ids = tokens(rng.choice([3, 33, 60]), rng.randrange(2)) + tokens(rng.randint(0, 2), rng.randrange(3))
        llm.engine.add_request(str(index), prompt(ids, rng.randint(0, len(ids))), greedy(rng.choice([2, 30])))
        if rng.random() < 0.3:
            aborted.add(victim := str(rng.randint(0, index)))
            llm.engine.abort_request(victim)
        for _ in range(rng.randrange(4)):
            outputs |= {output.request_id: output for output in llm.engine.step()}
    outputs |= drain(llm)
    oracle.assert_right([outputs[str(index)] for index in range(30) if str(index) not in aborted])
    assert_nothing_is_held(llm)

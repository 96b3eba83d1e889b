"""Whole log-probability vectors against those that tests/record_transformers.py recorded from transformers."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.engine.support import (
    RING,
    assert_as_recorded,
    assert_errs_at_most_twice_as_much,
    cached,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
    prompt,
)
from tests.prompts import distinct_tokens, recorded_prompts, three_level_tree

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers.npz")
PROMPTS = recorded_prompts()
TREE = [name for name in PROMPTS if name.startswith("tree")]
PARAMS = greedy(4, logit_bias=None)
assert_matches = partial(assert_as_recorded, RECORDED)


@pytest.mark.parametrize("name", ["one_token", "long"])
def test_whole(make_llm, backend, name):
    llm = make_llm(backend)
    assert_matches([name], generate(llm, [PROMPTS[name]], PARAMS))
    assert llm.stats().steps == 4


@pytest.mark.parametrize("budget", [29, 100])
def test_chunked(make_llm, backend, budget):
    llm = make_llm(backend, max_num_batched_tokens=budget)
    assert_matches(["long"], generate(llm, [PROMPTS["long"]], PARAMS))
    assert llm.stats().steps == -(-301 // budget) + 3


def test_with_replayssm(make_llm, backend):
    llm = make_llm(backend, ring=RING)
    fill_pools_with_nan(llm)
    assert_matches(TREE[:3], generate(llm, [PROMPTS[name] for name in TREE[:3]], PARAMS))


def test_from_a_snapshot(make_llm, backend):
    llm = make_llm(backend)
    generate(llm, [prompt([*PROMPTS["long"][:285], 7, 7, 7], 285)])
    results = generate(llm, [PROMPTS["long"]], PARAMS)
    assert cached(results) == [285]
    assert_matches(["long"], results)


@pytest.mark.parametrize("marked", [True, False])
def test_a_cold_tree_is_one_step_and_each_token_once(make_llm, backend, marked):
    llm = make_llm(backend)
    fill_pools_with_nan(llm)
    prompts = [prompt(ids, *(forks if marked else ())) for ids, forks in three_level_tree()]
    generate(llm, prompts, greedy(1))
    distinct = distinct_tokens(PROMPTS[name] for name in TREE)
    assert (llm.stats().steps, llm.stats().prefill_tokens) == (1, distinct)

    llm.reset_prefix_cache()
    results = generate(llm, prompts, PARAMS)
    assert sum(cached(results)) == sum(len(PROMPTS[name]) for name in TREE) - distinct
    assert_matches(TREE, results)


def test_8000_repeats_of_one_token(shared_engine, backend):
    llm = shared_engine(backend, "float32", max_model_len=8192, kv_cache_tokens=8192, max_num_seqs=1)
    assert_matches(["repeats"], generate(llm, [PROMPTS["repeats"]], PARAMS))


def test_bfloat16_errs_no_more_than_twice_as_much_as_transformers(make_llm, backend):
    names = [*TREE, "long", "one_token"]
    results = generate(make_llm(backend, "bfloat16"), [PROMPTS[name] for name in names], PARAMS)
    assert_errs_at_most_twice_as_much(RECORDED, names, results)


def test_the_weights_remember_so_a_lost_state_would_show(llm):
    generate(llm, [prompt(PROMPTS["long"], 285)])
    runner = llm._core.runner
    wiped = [pool._replace(states=pool.states * 0) if hasattr(pool, "states") else pool for pool in runner.memory.pools]
    runner.memory = runner.memory._replace(pools=wiped)
    (result,) = generate(llm, [[*PROMPTS["long"][:-1], 7]], PARAMS)
    llm.reset_prefix_cache()
    (right,) = generate(llm, [[*PROMPTS["long"][:-1], 7]], PARAMS)
    assert np.abs(logprob_table(result.outputs[0])[0] - logprob_table(right.outputs[0])[0]).max() > 0.5

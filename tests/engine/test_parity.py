"""Whole log-probability vectors of every hybrid family, against those recorded from transformers.

tests/record_transformers.py recorded dense Qwen3.5, and tests/record_transformers_families.py the other families.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

from tests.engine.support import (
    AMPLE_HOST,
    DENSE,
    RING,
    assert_as_recorded,
    assert_errs_at_most_twice_as_much,
    assert_nothing_is_held,
    cached,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
    prompt,
)
from tests.grid import grid
from tests.prompts import distinct_tokens, recorded_prompts, three_level_tree, tokens

DATA = Path(__file__).parents[1] / "data"
PROMPTS = recorded_prompts()
TREE = [name for name in PROMPTS if name.startswith("tree")]
PARAMS = greedy(4, logit_bias=None)
SHORT_RING = 2
"""The three decode steps of a recorded answer fill it, and start it again."""
# (family, back end, ring length). Each recurrence runs on both back ends, with ReplaySSM and without. Experts run
# on both too. Other test files share most of these engines.
QUICK = [
    *((DENSE, backend, ring) for backend in ("xla", "pallas") for ring in (0, RING)),
    ("qwen3_5_moe", "xla", 0),
    ("qwen3_next", "xla", SHORT_RING),
    ("granite", "pallas", SHORT_RING),
    ("granite_moe", "xla", SHORT_RING),
    ("nemotron_h", "xla", 0),
    ("nemotron_h_moe", "pallas", 0),
]
OTHER_BACKEND = [
    (family, "pallas" if backend == "xla" else "xla", SHORT_RING - ring)
    for family, backend, ring in QUICK
    if family != DENSE
]
slow_if_interpreted = [] if jax.default_backend() == "gpu" else [pytest.mark.slow]


def recorded(family, names):
    """A family's recording, and the keys of these prompts in it."""
    if family == DENSE:
        return np.load(DATA / "transformers.npz"), names
    return np.load(DATA / "transformers_families.npz"), [f"{family}.{name}" for name in names]


def assert_matches(family, names, results):
    assert_as_recorded(*recorded(family, names), results)


@pytest.fixture
def make(make_llm, family, backend, ring):
    """Makes the case's engine, with NaN in its pools."""

    def with_limits(**limits):
        llm = make_llm(backend, family=family, ring=ring, **limits)
        fill_pools_with_nan(llm)
        return llm

    return with_limits


every_family = pytest.mark.parametrize(("family", "backend", "ring"), grid(QUICK, OTHER_BACKEND))


def assert_a_cold_tree_is_one_step_and_each_token_once(llm, family, prompts):
    results = generate(llm, prompts, PARAMS)
    assert_matches(family, TREE, results)
    distinct = distinct_tokens(PROMPTS[name] for name in TREE)
    assert (llm.stats().steps, llm.stats().prefill_tokens) == (1 + 3, distinct)
    assert sum(cached(results)) == sum(len(PROMPTS[name]) for name in TREE) - distinct


@every_family
def test_whole(make, family):
    llm, names = make(), ["long", "one_token"]
    assert_matches(family, names, generate(llm, [PROMPTS[name] for name in names], PARAMS))
    assert llm.stats().steps == 4


@every_family
def test_chunked(make, family):
    llm = make(max_num_batched_tokens=99)
    assert_matches(family, ["long"], generate(llm, [PROMPTS["long"]], PARAMS))
    assert llm.stats().steps == 4 + 3


@every_family
def test_a_marked_tree(make, family):
    prompts = [prompt(ids, *forks) for ids, forks in three_level_tree()]
    assert_a_cold_tree_is_one_step_and_each_token_once(make(), family, prompts)


@every_family
def test_loaded_back_from_the_host(make, family):
    llm = make(host_bytes=AMPLE_HOST, max_model_len=310, kv_cache_tokens=310, num_snapshot_slots=1)
    generate(llm, [prompt([*PROMPTS["long"][:285], 7], 285)], greedy(1))
    generate(llm, [prompt(tokens(308, 77), 300)], greedy(1))
    results = generate(llm, [PROMPTS["long"]], PARAMS)
    assert (cached(results), llm.stats().host_loads) == ([285], 1)
    assert_matches(family, ["long"], results)
    assert_nothing_is_held(llm)


@every_family
def test_from_the_snapshot_of_an_answer(make):
    """With ReplaySSM, that snapshot has ring entries applied."""
    llm = make()
    (first,) = generate(llm, [tokens(30, 1)], greedy(4))
    later = [*tokens(30, 1), *first.outputs[0].token_ids, 7]
    (warm,) = generate(llm, [later], greedy(4))
    llm.reset_prefix_cache()
    (cold,) = generate(llm, [later], greedy(4))
    assert cached([warm, cold]) == [33, 0]
    np.testing.assert_allclose(logprob_table(warm.outputs[0]), logprob_table(cold.outputs[0]), atol=1e-3, rtol=0)


def test_a_tree_without_markers(make_llm, backend):
    llm = make_llm(backend)
    fill_pools_with_nan(llm)
    assert_a_cold_tree_is_one_step_and_each_token_once(llm, DENSE, [PROMPTS[name] for name in TREE])


def test_in_steps_shorter_than_a_chunk(make_llm, backend):
    llm = make_llm(backend, max_num_batched_tokens=29)
    assert_matches(DENSE, ["long"], generate(llm, [PROMPTS["long"]], PARAMS))
    assert llm.stats().steps == 11 + 3


def test_from_a_snapshot_on_the_device(make_llm, backend):
    llm = make_llm(backend)
    generate(llm, [prompt([*PROMPTS["long"][:285], 7, 7, 7], 285)])
    results = generate(llm, [PROMPTS["long"]], PARAMS)
    assert cached(results) == [285]
    assert_matches(DENSE, ["long"], results)


@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=slow_if_interpreted)])
def test_8000_repeats_of_one_token(shared_engine, backend):
    llm = shared_engine(backend, "float32", max_model_len=8192, kv_cache_tokens=8192, max_num_seqs=1)
    assert_matches(DENSE, ["repeats"], generate(llm, [PROMPTS["repeats"]], PARAMS))


@pytest.mark.usefixtures("unoptimized")
def test_an_fp8_release(make_llm):
    family = "qwen3_5_moe_fp8"
    assert_matches(family, ["long"], generate(make_llm(family=family), [PROMPTS["long"]], PARAMS))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        (DENSE, "xla"),
        pytest.param(DENSE, "pallas", marks=slow_if_interpreted),
        ("qwen3_5_moe", "xla"),
        ("nemotron_h", "pallas"),
    ],
)
def test_bfloat16_errs_no_more_than_twice_as_much_as_transformers(make_llm, family, backend):
    names = [*(TREE if backend == "xla" or family == DENSE else TREE[:2]), "long", "one_token"]
    results = generate(make_llm(backend, "bfloat16", family=family), [PROMPTS[name] for name in names], PARAMS)
    assert_errs_at_most_twice_as_much(*recorded(family, names), results)


def test_the_weights_remember_so_a_lost_state_would_show(llm):
    generate(llm, [prompt(PROMPTS["long"], 285)])
    runner = llm._core.runner
    wiped = [pool._replace(states=pool.states * 0) if hasattr(pool, "states") else pool for pool in runner.memory.pools]
    runner.memory = runner.memory._replace(pools=wiped)
    (result,) = generate(llm, [[*PROMPTS["long"][:-1], 7]], PARAMS)
    llm.reset_prefix_cache()
    (right,) = generate(llm, [[*PROMPTS["long"][:-1], 7]], PARAMS)
    assert np.abs(logprob_table(result.outputs[0])[0] - logprob_table(right.outputs[0])[0]).max() > 0.5

"""Every family beyond dense Qwen3.5, against what tests/record_transformers_families.py recorded from transformers."""

from pathlib import Path

import numpy as np
import pytest

from tests.engine.support import (
    AMPLE_HOST,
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
from tests.families import FAMILIES
from tests.prompts import distinct_tokens, recorded_prompts, three_level_tree, tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_families.npz")
PROMPTS = recorded_prompts()
TREE = [name for name in PROMPTS if name.startswith("tree")]
PARAMS = greedy(4, logit_bias=None)
SHORT_RING = 2
"""The three decode steps of a recorded answer fill it, and start it again."""


def cases():
    """Each family has ReplaySSM on one back end, and each recurrence on both."""
    for index, family in enumerate(family for family in FAMILIES if not family.endswith("fp8")):
        for offset, backend in enumerate(("xla", "pallas")):
            ring = SHORT_RING * ((index + offset) % 2)
            yield pytest.param((family, backend, ring), id=f"{family}-{backend}{'-replay' * bool(ring)}")


@pytest.fixture(params=list(cases()))
def case(request, make_llm):
    """A maker of engines with NaN in their pools, and a check of results against the recording."""
    family, backend, ring = request.param

    def make(**limits):
        llm = make_llm(backend, family=family, ring=ring, **limits)
        fill_pools_with_nan(llm)
        return llm

    return make, lambda names, results: assert_as_recorded(RECORDED, [f"{family}.{name}" for name in names], results)


def test_whole(case):
    make, check = case
    llm = make()
    check(["long", "one_token"], generate(llm, [PROMPTS["long"], PROMPTS["one_token"]], PARAMS))
    assert llm.stats().steps == 4


def test_chunked(case):
    make, check = case
    llm = make(max_num_batched_tokens=99)
    check(["long"], generate(llm, [PROMPTS["long"]], PARAMS))
    assert llm.stats().steps == 4 + 3


def test_in_a_packed_tree(case):
    make, check = case
    llm = make()
    results = generate(llm, [prompt(ids, *forks) for ids, forks in three_level_tree()], PARAMS)
    check(TREE, results)
    assert (llm.stats().steps, llm.stats().prefill_tokens) == (4, distinct_tokens(PROMPTS[name] for name in TREE))


def test_loaded_back_from_the_host(case):
    make, check = case
    llm = make(host_bytes=AMPLE_HOST, max_model_len=310, kv_cache_tokens=310, num_snapshot_slots=1)
    generate(llm, [prompt([*PROMPTS["long"][:285], 7], 285)], greedy(1))
    generate(llm, [prompt(tokens(308, 77), 300)], greedy(1))
    results = generate(llm, [PROMPTS["long"]], PARAMS)
    assert (cached(results), llm.stats().host_loads) == ([285], 1)
    check(["long"], results)
    assert_nothing_is_held(llm)


def test_from_the_snapshot_of_an_answer(case):
    """With ReplaySSM, that snapshot has a ring entry applied."""
    make, _ = case
    llm = make()
    (first,) = generate(llm, [tokens(30, 1)], PARAMS)
    later = [*tokens(30, 1), *first.outputs[0].token_ids, 7]
    (warm,) = generate(llm, [later], PARAMS)
    llm.reset_prefix_cache()
    (cold,) = generate(llm, [later], PARAMS)
    assert cached([warm, cold]) == [33, 0]
    np.testing.assert_allclose(logprob_table(warm.outputs[0]), logprob_table(cold.outputs[0]), atol=1e-3, rtol=0)


def test_an_fp8_release(make_llm):
    results = generate(make_llm(family="qwen3_5_moe_fp8"), [PROMPTS["long"]], PARAMS)
    assert_as_recorded(RECORDED, ["qwen3_5_moe_fp8.long"], results)


@pytest.mark.parametrize(("family", "backend"), [("qwen3_5_moe", "xla"), ("nemotron_h", "pallas")])
def test_bfloat16_errs_no_more_than_twice_as_much_as_transformers(make_llm, family, backend):
    names = [*TREE, "long", "one_token"]
    results = generate(make_llm(backend, "bfloat16", family=family), [PROMPTS[name] for name in names], PARAMS)
    assert_errs_at_most_twice_as_much(RECORDED, [f"{family}.{name}" for name in names], results)

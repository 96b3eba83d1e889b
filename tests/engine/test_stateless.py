"""Llama and Qwen3, which have no recurrent layer: every cached token is a place to resume."""

from pathlib import Path

import numpy as np
import pytest

from tests.engine.support import (
    AMPLE_HOST,
    assert_as_recorded,
    assert_nothing_is_held,
    cached,
    continuation,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
    prompt,
)
from tests.grid import grid
from tests.prompts import distinct_tokens, recorded_prompts, tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_variants.npz")
PROMPTS = recorded_prompts()
LONG = PROMPTS["long"]
PARAMS = greedy(4, logit_bias=None)
ONE_PROMPT = {"max_model_len": 310, "kv_cache_tokens": 310}


@pytest.fixture
def make(make_llm):
    return lambda **limits: make_llm(family="qwen3", **limits)


def cached_of_long(llm):
    results = generate(llm, [LONG], PARAMS)
    assert_as_recorded(RECORDED, ["qwen3.long"], results)
    return results[0].num_cached_tokens


@pytest.mark.parametrize(
    ("family", "backend", "devices"),
    grid(
        quick=[("llama", "pallas", 2), ("qwen3", "xla", 1)],
        full=[("llama", "xla", 2), ("llama", "pallas", 1), ("qwen3", "pallas", 1)],
    ),
)
def test_a_tree_and_a_hit_match_transformers(make_llm, family, backend, devices):
    llm = make_llm(backend, family=family, devices=devices)
    fill_pools_with_nan(llm)
    names = [name for name in PROMPTS if name.startswith("tree")]
    results = generate(llm, [PROMPTS[name] for name in names], PARAMS)
    assert (llm.stats().steps, llm.stats().prefill_tokens) == (4, distinct_tokens(PROMPTS[name] for name in names))
    generate(llm, [LONG[:101] + tokens(50, 9)], greedy(1))
    results += generate(llm, [LONG, PROMPTS["one_token"]], PARAMS)
    assert_as_recorded(RECORDED, [f"{family}.{name}" for name in (*names, "long", "one_token")], results)
    assert cached(results)[-2:] == [101, 0]
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(("shared", "rest"), [(1, 9), (5, 0), (101, 0), (300, 3), (301, 3)])
def test_every_shared_token_but_the_last_of_the_prompt_is_cached(make, shared, rest):
    llm = make()
    generate(llm, [LONG[:shared] + [7] * rest], greedy(1))
    assert cached_of_long(llm) == llm.stats().device_hit_tokens == min(shared, 300)
    assert (llm.stats().num_snapshot_slots, llm.stats().reuse_lost_tokens) == (0, 0)


def test_prompts_that_are_queued_together_share_however_little_they_have_in_common(make):
    assert cached(generate(make(), [LONG[:3] + tokens(5, seed) for seed in (1, 2, 3)])) == [0, 3, 3]


def test_a_prompt_resumes_inside_an_answer(make):
    llm = make()
    later = [*continuation(generate(llm, [tokens(30, 1)], greedy(9))[0])[:34], 7, 8]
    (warm,) = generate(llm, [later], PARAMS)
    (cold,) = generate(llm, [prompt(later, cache_salt="another")], PARAMS)
    assert cached([warm, cold]) == [34, 0]
    np.testing.assert_allclose(logprob_table(warm.outputs[0]), logprob_table(cold.outputs[0]), atol=1e-3, rtol=0)


def test_a_marked_prefix_outlasts_newer_ones(make):
    llm = make(**ONE_PROMPT)
    generate(llm, [prompt([*LONG[:100], 7], 100)], greedy(1))
    for seed in range(10, 14):
        generate(llm, [tokens(100, seed)], greedy(1))
    assert (cached_of_long(llm), llm.stats().snapshots_skipped) == (100, 0)


def test_a_prompt_resumes_at_any_token_of_the_host_tier(make):
    llm = make(host_bytes=AMPLE_HOST, **ONE_PROMPT)
    generate(llm, [LONG[:101] + tokens(150, 9)], greedy(1))
    generate(llm, [tokens(308, 77)], greedy(1))
    assert cached_of_long(llm) == 101
    assert (llm.stats().host_hit_tokens, llm.stats().device_hit_tokens, llm.stats().host_loads) == (101, 0, 1)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("part_bytes", [1, 1 << 28])
def test_a_saved_cache_holds_both_tiers_with_marks_and_salts(make, tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr("hybridlm.saved_cache.parts._PART_BYTES", part_bytes)
    llm = make(host_bytes=AMPLE_HOST, **ONE_PROMPT)
    generate(llm, [LONG[:101] + tokens(150, 9)], greedy(1))
    generate(llm, [prompt(tokens(308, 77), 50, cache_salt="tenant")], greedy(1))
    llm.save_prefix_cache(tmp_path)

    llm = make()
    fill_pools_with_nan(llm)
    llm.load_prefix_cache(tmp_path)
    assert [
        node.end for node in llm._core.scheduler.cache.forest.root("tenant").descendants() if node.label.marked
    ] == [50]
    assert cached_of_long(llm) == 101
    assert cached(generate(llm, [prompt(tokens(77, 77), cache_salt="tenant"), prompt(tokens(77, 77))])) == [76, 0]


def test_candidates_are_scored_from_a_hit(make):
    llm, ids = make(), PROMPTS["tree_4"]
    generate(llm, [ids], greedy(1))
    before = llm.stats().prefill_tokens
    (score,) = llm.score(prompt(ids[:60]), [ids[60:65]])
    expected = RECORDED["qwen3.prompt_logprobs"][range(59, 64), ids[60:65]]
    np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-3, rtol=0)
    assert llm.stats().prefill_tokens - before == 5


def test_a_preempted_sequence_resumes_from_its_pages(make):
    prompts = [tokens(9, 1), tokens(9, 2)]
    expected = generate(make(), prompts, greedy(40))
    llm = make(max_model_len=70, kv_cache_tokens=70, host_bytes=AMPLE_HOST)
    results = generate(llm, prompts, greedy(40))
    assert [result.outputs[0].token_ids for result in results] == [result.outputs[0].token_ids for result in expected]
    assert llm.stats().preemptions > 0 and llm.stats().prefill_tokens == 18


def test_a_saved_prompt_that_is_too_long_for_the_pool_loads_in_part(make, tmp_path):
    llm = make()
    generate(llm, [LONG], greedy(1))
    llm.save_prefix_cache(tmp_path)
    llm = make(max_model_len=200, kv_cache_tokens=200)
    llm.load_prefix_cache(tmp_path)
    assert cached(generate(llm, [[*LONG[:101], 7]])) == [101]

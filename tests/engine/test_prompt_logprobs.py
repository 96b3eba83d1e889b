"""`prompt_logprobs` against transformers, with a recurrent state and without, whatever is cached or shared."""

from pathlib import Path

import numpy as np
import pytest

from hybridlm.runner.definition import ProgramId
from tests.engine.support import (
    AMPLE_HOST,
    POISON,
    VOCAB_SIZE,
    assert_nothing_is_held,
    cached,
    generate,
    greedy,
    prompt,
)
from tests.prompts import recorded_prompts, tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_variants.npz")
IDS = recorded_prompts()["tree_4"]


@pytest.fixture(params=["qwen3_5_moe", "qwen3"])
def family(request):
    return request.param


def assert_right(family, result, top, start=1, length=None):
    """For the entries before `length`, up to where the prompt is IDS."""
    entries = result.prompt_logprobs
    assert len(entries) == len(result.prompt_token_ids) and entries[:start] == [None] * start
    for position in range(start, length or len(IDS)):
        expected, token = RECORDED[f"{family}.prompt_logprobs"][position - 1], result.prompt_token_ids[position]
        entry = entries[position]
        assert next(iter(entry)) == token and len(entry) == top + (entry[token].rank > top)
        np.testing.assert_allclose([each.logprob for each in entry.values()], expected[list(entry)], atol=1e-3, rtol=0)
        by_rank = np.sort(expected)[::-1][[each.rank - 1 for each in entry.values()]]
        np.testing.assert_allclose(by_rank, expected[list(entry)], atol=1e-3, rtol=0)
        assert sorted(each.rank for each in entry.values())[:top] == list(range(1, top + 1))


@pytest.mark.parametrize(("top", "step"), [(0, 320), (5, 17), (VOCAB_SIZE, 320)])
def test_cold_and_with_the_whole_prompt_cached(make_llm, family, top, step):
    llm = make_llm(family=family, max_num_batched_tokens=step)
    (plain,) = generate(llm, [prompt(IDS, 40, len(IDS))])
    assert plain.prompt_logprobs is None
    for salt in ("cold", None):
        (result,) = generate(llm, [prompt(IDS, cache_salt=salt)], greedy(prompt_logprobs=top))
        assert_right(family, result, top)
        assert (result.num_cached_tokens, result.outputs[0].token_ids) == (0, plain.outputs[0].token_ids)
    assert_nothing_is_held(llm)


def test_prompts_that_share_a_prefix_compute_it_once_and_each_get_their_own(make_llm, family):
    llm, other = make_llm(family=family), [*IDS[:60], 7, 8]
    params = [greedy(), greedy(prompt_logprobs=2), greedy(prompt_logprobs=0), greedy(prompt_logprobs=1, n=5)]
    _, whole, forked, many = generate(llm, [IDS, IDS, other, IDS], params)
    assert_right(family, whole, 2)
    assert_right(family, forked, 0, length=61)
    assert_right(family, many, 1)
    assert llm.stats().prefill_tokens == len(IDS) + 2 + 6  # each completion computes its last token


@pytest.mark.parametrize("marks", [(), (50,)])
def test_what_lies_before_the_start_comes_from_the_cache(make_llm, family, marks):
    llm, params = make_llm(family=family), greedy(prompt_logprobs=3, prompt_logprob_start=50)
    generate(llm, [prompt([*IDS[:50], 7, 8], *marks)], params)
    (result,) = generate(llm, [IDS], params)
    assert_right(family, result, 3, start=50)
    assert result.num_cached_tokens == 49  # the logits after the 50th token give the first entry


def test_what_lies_before_the_start_comes_from_the_host(make_llm, family):
    llm = make_llm(family=family, host_bytes=AMPLE_HOST, max_model_len=120, kv_cache_tokens=120)
    generate(llm, [prompt(IDS, 40, 70)], greedy(1))
    generate(llm, [tokens(118, 77)], greedy(1))
    (result,) = generate(llm, [IDS], greedy(prompt_logprobs=1, prompt_logprob_start=50))
    assert_right(family, result, 1, start=50)
    assert result.num_cached_tokens == llm.stats().host_hit_tokens == (49 if family == "qwen3" else 40)


def test_a_prompt_with_nothing_to_score(llm):
    params = [greedy(prompt_logprobs=1), greedy(prompt_logprobs=1, prompt_logprob_start=99)]
    assert [result.prompt_logprobs for result in generate(llm, [[5], [5, 6]], params)] == [[None], [None, None]]


def test_a_neighbour_whose_logits_are_not_finite_changes_nothing(llm):
    params = greedy(prompt_logprobs=0)
    spoiled, sound = generate(llm, [[*IDS[:60], POISON, 5], IDS], params)
    (alone,) = generate(llm, [prompt(IDS, cache_salt="alone")], params)
    assert (spoiled.outputs[0].finish_reason, spoiled.prompt_logprobs, cached([alone])) == ("error", None, [0])
    ours, theirs = ([e[t].logprob for e, t in zip(r.prompt_logprobs[1:], IDS[1:], strict=True)] for r in (sound, alone))
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def test_logits_exist_for_a_few_positions_at_a_time(llm, monkeypatch):
    compiler, sizes = llm._core.runner.compiler, []
    get = type(compiler).__getitem__
    monkeypatch.setattr(type(compiler), "__getitem__", lambda self, id_: sizes.append(id_) or get(self, id_))
    generate(llm, [tokens(1000, 1)], greedy(1, prompt_logprobs=20))
    sizes = [size for kind, size in sizes if kind == "score"]
    assert sum(sizes) >= 999 and max(sizes) == 24
    memory = get(compiler, ProgramId("score", 24)).memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 1000 * VOCAB_SIZE * 4 / 2

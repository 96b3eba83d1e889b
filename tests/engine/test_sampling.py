"""Each sampling setting, against the same rule written in NumPy over the engine's raw log-probabilities."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

from hybridlm import SamplingParams
from hybridlm.engine.factory import RequestFactory
from hybridlm.runner import sampler
from hybridlm.runner.row_settings import RowSettings, Sampling, TokenRules, sampler_inputs
from tests.engine.support import POISON, cached, generate, greedy, logprob_table
from tests.prompts import tokens
from tests.tiny_model import CONFIG_EOS

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.02, 0.18])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4, 5]),
        ({"top_k": 3}, [1, 3, 5]),
        ({"top_k": 100}, [0, 1, 2, 3, 4, 5]),
        ({"top_p": 0.6}, [1, 3]),
        ({"top_p": 0.66}, [1, 3, 5]),
        ({"top_p": 1e-50}, [1]),
        ({"min_p": 0.2}, [1, 2, 3, 5]),
        ({"min_p": 1}, [1]),
        ({"top_k": 3, "top_p": 0.75}, [1, 3]),  # top-p measures what top-k has left
        ({"temperature": 2, "top_p": 0.6}, [1, 3, 5]),
        ({"temperature": 1e40, "top_k": 1}, [1]),
    ],
)
def test_draws_follow_the_truncated_distribution(settings, kept):
    draws = 20_000
    params = SamplingParams(**settings)
    table = RowSettings(1, 6)
    table.set(0, Sampling(TokenRules(params, frozenset(), 6), (1, 2), []))
    inputs = sampler_inputs(table.gather(np.zeros(draws, np.int32), np.arange(draws, dtype=np.int32)))
    logits = np.tile(np.log(PROBABILITIES, dtype=np.float32) + 2, (draws, 1))  # some above zero, some below
    no_masks = np.zeros((draws, 1), np.uint32)
    samples, _ = jax.jit(sampler.sample, static_argnums=4)(logits, sampler.empty_state(1, 6), inputs, no_masks, 1)
    expected = np.zeros(6)
    expected[kept] = PROBABILITIES[kept] ** (1 / params.temperature)
    frequencies = np.bincount(samples.tokens, minlength=6) / draws
    assert np.flatnonzero(frequencies).tolist() == kept
    np.testing.assert_allclose(frequencies, expected / expected.sum(), atol=0.012)


@pytest.mark.parametrize("pages", [2048, 70], ids=["ample", "preempted"])
def test_presence_and_frequency_penalties_and_bias(make_llm, pages):
    llm = make_llm(max_model_len=70, kv_cache_tokens=pages)
    bias = {POISON: -100, 5: 6.0, 101: 7.0}
    params = greedy(40, presence_penalty=0.7, frequency_penalty=0.4, logit_bias=bias)
    for result in generate(llm, [tokens(9, 1), tokens(9, 2)], params):
        counts = np.zeros(256)
        for token, scores in zip(result.outputs[0].token_ids, logprob_table(result.outputs[0]), strict=True):
            scores[list(bias)] += list(bias.values())
            assert token == np.argmax(scores - 0.7 * (counts > 0) - 0.4 * counts)
            counts[token] += 1
        assert counts.max() > 3
    assert (llm.stats().preemptions > 0) == (pages == 70)


@pytest.mark.parametrize(("logits", "expected"), [([3, 2.5, 1.6, 0], [2, 0, 0]), ([-1, -1.1, -1.9, -9], [2, 0, 0])])
def test_the_repetition_penalty_covers_prompt_and_output_and_both_signs(logits, expected):
    sampling = Sampling(TokenRules(SamplingParams(temperature=0, repetition_penalty=2), frozenset(), 4), (0, 0), [0])
    table = RowSettings(1, 4)
    table.set(0, sampling)
    state = sampler.set_row(sampler.empty_state(1, 4), 0, *sampling.tables([0, 1]))
    inputs = sampler_inputs(table.gather(np.zeros(1, np.int32), np.zeros(1, np.int32)))
    for token in expected:
        samples, state = jax.jit(sampler.sample, static_argnums=4)(
            np.float32([logits]), state, inputs, np.uint32([[0]]), 1
        )
        assert samples.tokens.tolist() == [token]


def test_a_seed_draws_the_same_whatever_else_is_in_the_batch(make_llm):
    def params(seed, **settings):
        return greedy(30, temperature=1, seed=seed, logprobs=None, **settings)

    (alone,) = generate(make_llm(), [tokens(9, 1)], params(5))
    llm = make_llm(max_model_len=60, kv_cache_tokens=60, max_num_batched_tokens=7)
    others = [params(None, top_k=4), params(6, top_p=0.5, presence_penalty=1), params(6), params(5)]
    *_, other_seed, crowded = generate(llm, [tokens(9, 1)] * 4, others)
    assert llm.stats().preemptions > 0
    assert crowded.outputs[0].token_ids == alone.outputs[0].token_ids != other_seed.outputs[0].token_ids


def test_unseeded_requests_differ(llm):
    first, second = generate(llm, [tokens(9, 1)] * 2, greedy(12, temperature=1))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


@pytest.mark.parametrize(("length", "n"), [(10, 4), (100, 4), (10, 30)])
def test_several_completions_prefill_once(llm, oracle, length, n):
    (result,) = generate(llm, [tokens(length, 1)], greedy(8, n=n, temperature=1, seed=1))
    assert [completion.index for completion in result.outputs] == list(range(n))
    assert len({tuple(completion.token_ids) for completion in result.outputs}) == n
    assert llm.stats().prefill_tokens == length + n - 1  # each computes the last token for its own logits
    assert cached([result]) == [0]
    oracle.assert_right(generate(llm, [tokens(length, 1)], greedy(n=n)))


def test_the_end_token_min_tokens_and_ignore_eos(llm):
    def completion(**settings):
        params = SamplingParams(max_tokens=6, temperature=0, logit_bias={CONFIG_EOS: 100, 8: 50}, **settings)
        output = generate(llm, [tokens(5, 1)], params)[0].outputs[0]
        return output.token_ids, output.finish_reason, output.stop_reason

    assert completion() == ([CONFIG_EOS], "stop", None)
    assert completion(min_tokens=3) == ([8, 8, 8, CONFIG_EOS], "stop", None)
    assert completion(ignore_eos=True) == ([CONFIG_EOS] * 6, "length", None)
    assert completion(ignore_eos=True, min_tokens=2, stop_token_ids=[CONFIG_EOS]) == ([8, 8, 2], "stop", CONFIG_EOS)


@pytest.mark.parametrize("count", [None, 0, 3])
def test_logprobs_are_raw_and_hold_the_sampled_token_and_the_best_others(llm, count):
    (full,) = generate(llm, [tokens(5, 1)], greedy(1))
    table = logprob_table(full.outputs[0])[0]
    ranking = np.argsort(-table).tolist()
    for rank in (2, 40):
        token = ranking[rank - 1]
        params = SamplingParams(max_tokens=1, temperature=0.5, top_k=1, logit_bias={token: 50}, logprobs=count)
        output = generate(llm, [tokens(5, 1)], params)[0].outputs[0]
        assert output.cumulative_logprob == pytest.approx(table[token], abs=1e-4)
        if count is None:
            assert output.logprobs is None
            continue
        (entries,) = output.logprobs
        assert list(entries) == [token, *[other for other in ranking if other != token][:count]]
        assert Counter(ranking[entry.rank - 1] for entry in entries.values()) == Counter(list(entries))
        np.testing.assert_allclose([entry.logprob for entry in entries.values()], table[list(entries)], atol=1e-4)


def test_a_seed_of_minus_one_is_no_seed(llm):
    first, second = generate(llm, [tokens(9, 1)] * 2, greedy(12, temperature=1, seed=-1))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


@pytest.mark.parametrize("pages", [2048, 60], ids=["ample", "preempted"])
def test_only_allowed_tokens_are_drawn_whatever_their_bias(make_llm, pages):
    llm, allowed = make_llm(max_model_len=40, kv_cache_tokens=pages), [200, 3, 17]
    settings = [
        greedy(30, allowed_token_ids=allowed, logit_bias={5: 1e38}),
        greedy(30, allowed_token_ids=allowed, temperature=50, logit_bias=dict.fromkeys(allowed, -1e38)),
        greedy(30),
    ]
    best, random, free = (result.outputs[0] for result in generate(llm, [tokens(9, 1)] * 3, settings))
    assert best.token_ids == [allowed[index] for index in logprob_table(best)[:, allowed].argmax(axis=1)]
    assert set(random.token_ids) == set(allowed)
    assert set(free.token_ids) - set(allowed)
    assert (llm.stats().preemptions > 0) == (pages == 60)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_token_ids": []}, "at least one token"),
        ({"allowed_token_ids": [256]}, "256 in allowed_token_ids is outside"),
        ({"allowed_token_ids": [CONFIG_EOS], "min_tokens": 1}, "min_tokens cannot be met"),
        ({"prompt_logprobs": 257}, "prompt_logprobs=257 is above"),
        ({"prompt_logprob_start": 3}, "needs prompt_logprobs"),
        ({"stop": ["a"] * 1025}, "stop may hold 1,024 strings"),
        ({"stop": "a" * (1 << 20) + "b"}, "1,048,576 characters"),
        ({"guided_decoding": object()}, "Use structured_outputs"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(llm, settings, message):
    with pytest.raises(ValueError, match=message):
        generate(llm, [tokens(5, 1)], SamplingParams(**settings))


@pytest.mark.parametrize(("num_prompts", "n"), [(1, 400), (400, 1)])
def test_long_lists_of_tokens_are_kept_once(llm, num_prompts, n):
    model = replace(llm.model_info, vocab_size=50_000)
    factory, many = RequestFactory(model, None, 0, find_boundary=False), range(1000, 50_000)
    params = SamplingParams(n=n, stop_token_ids=many, allowed_token_ids=many, logit_bias=dict.fromkeys(many[:9000], 1))
    tracemalloc.start()
    requests = [factory.from_prompt({"prompt_token_ids": [1]}, params) for _ in range(num_prompts)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(len(request.sequences) for request in requests) == 400
    assert held < 16 << 20

    params.stop_token_ids.pop()  # a change is seen by later requests, and by no earlier one
    later = factory.from_prompt({"prompt_token_ids": [1]}, params)
    assert [len(request.params.stop_token_ids) for request in (requests[0], later)] == [49_000, 48_999]


def test_only_running_completions_have_a_copy_of_the_prompt(llm):
    request = llm._factory.from_prompt({"prompt_token_ids": tokens(300, 1)}, greedy(2, n=60, logprobs=None))
    llm._core.submit([request])
    while request.num_unfinished:
        lists = {id(each.tokens) for each in request.sequences if len(each.tokens) >= 300}
        assert len(lists) <= 1 + llm.stats().running_sequences
        llm._core.step()
    assert [len(each.token_ids) for each in request.output().outputs] == [2] * 60

"""`llm.score`, against transformers' recorded log-probabilities and against generation."""

from pathlib import Path

import numpy as np
import pytest

from tests.engine.support import (
    POISON,
    VOCAB_SIZE,
    assert_nothing_is_held,
    drain,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
    prompt,
)
from tests.prompts import distinct_tokens, recorded_prompts, three_level_tree, tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers.npz")
PROMPTS = recorded_prompts()


def test_candidates_that_begin_alike_match_transformers(make_llm, backend):
    """The tree's system prompt is the prompt. Each candidate is a document, a question and the recorded answer."""
    llm, names = make_llm(backend), [f"tree_{index}" for index in range(12)]
    fill_pools_with_nan(llm)
    (ids, (system, _)), *_ = three_level_tree()
    candidates = [PROMPTS[name][system:] + RECORDED[f"{name}.tokens"].tolist() for name in names]
    scores = llm.score(prompt(ids[:system]), candidates)
    for name, candidate, score in zip(names, candidates, scores, strict=True):
        assert (score.token_ids, score.logprob) == (candidate, pytest.approx(sum(score.token_logprobs)))
        np.testing.assert_allclose(
            score.token_logprobs[-4:], RECORDED[f"{name}.float32"].max(axis=1), atol=1e-3, rtol=0
        )
    stats = llm.stats()
    assert stats.prefill_tokens == distinct_tokens(ids[:system] + candidate[:-1] for candidate in candidates)
    assert (stats.steps, stats.generated_tokens) == (2, 0)  # 343 tokens, in steps of 320
    assert_nothing_is_held(llm)


def test_a_thousand_candidates_with_a_handful_of_slots(make_llm):
    """Every token of the vocabulary after each beginning of the recorded answer, so all are transformers' figures."""
    llm, answer = make_llm(max_num_seqs=2, num_snapshot_slots=2), RECORDED["long.tokens"].tolist()
    candidates = [[*answer[:depth], token] for depth in range(4) for token in range(VOCAB_SIZE)]
    scores = llm.score(prompt(PROMPTS["long"]), candidates)
    expected = RECORDED["long.float32"]
    before = np.cumsum([0, *expected.max(axis=1)[:-1]])
    np.testing.assert_allclose([s.logprob for s in scores], (before[:, None] + expected).ravel(), atol=1e-3, rtol=0)
    assert llm.stats().prefill_tokens == 301 + 3


def test_beside_generation_and_after_it_through_its_snapshots(llm, oracle):
    text = tokens(60, 1)
    llm.engine.add_request("open", prompt(text, 45, 50), greedy(20))
    llm.engine.step()
    candidates = [text[40:], [*text[40:48], 7, 8], text[40:41], text[40:], [9] * 30]
    for scores in [llm.score(prompt(text[:40]), candidates) for _ in range(2)]:
        for candidate, score in zip(candidates, scores, strict=True):
            places = sorted({0, len(candidate) // 2, len(candidate) - 1})
            results = generate(oracle.llm, [text[:40] + candidate[:place] for place in places], greedy(1))
            expected = [
                logprob_table(r.outputs[0])[0, candidate[place]] for r, place in zip(results, places, strict=True)
            ]
            np.testing.assert_allclose([score.token_logprobs[place] for place in places], expected, atol=1e-3, rtol=0)
    oracle.assert_right([drain(llm)["open"]])
    assert_nothing_is_held(llm)


def test_logits_that_are_not_finite_fail_the_call_and_nothing_else(llm, oracle):
    llm.engine.add_request("open", prompt(tokens(50, 1)), greedy())
    with pytest.raises(RuntimeError, match="not finite"):
        llm.score(prompt(tokens(40, 1)), [[5, 6], [7, POISON, 8], *([index, 5] for index in range(10, 40))])
    oracle.assert_right([drain(llm)["open"]])
    assert np.isfinite(llm.score(prompt(tokens(40, 1)), [[7, POISON]])[0].logprob)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ("text", "candidates must be a list"),
        (None, "candidates must be a list"),
        ([5, 6], "Candidate 0: a candidate that is not text must be a list"),
        ([[5], []], "Candidate 1: It is empty"),
        ([[5, VOCAB_SIZE]], "Candidate 0: .*outside the model's vocabulary"),
        ([[5.0]], "must hold integers"),
        ([[5] * 25], "25 tokens, but max_model_len leaves room for 24"),
        (["text"], "no tokenizer"),
    ],
)
def test_bad_candidates_are_named_before_anything_runs(llm, candidates, message):
    with pytest.raises(ValueError, match=message):
        llm.score(prompt(tokens(1000, 1)), candidates)
    assert llm.stats().steps == 0


def test_no_candidates_and_one_that_fills_the_context(llm):
    assert llm.score(prompt(tokens(9, 1)), []) == []
    assert len(llm.score(prompt(tokens(1000, 1)), iter([np.full(24, 5)]))[0].token_logprobs) == 24

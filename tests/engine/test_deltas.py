"""What `Engine.step` returns, also when a step gives a sequence several tokens."""

from operator import itemgetter

import jax
import numpy as np
import pytest

from hybridlm.engine.deltas import Deltas
from tests.engine.support import RING, assert_nothing_is_held, cached, continuation, generate, greedy, prompt
from tests.prompts import tokens


def run(engine, requests, *, stream):
    engine.submit(requests, stream=stream)
    steps = []
    while not engine.idle:
        (deltas := Deltas()).note(engine.step())
        steps.append(list(deltas))
    return [deltas for deltas in steps if deltas]


@pytest.fixture
def three_at_once(monkeypatch):
    """Has an engine take in the samples of three forward passes as those of one, as it would accepted drafts."""

    def rig(engine):
        take_in, held = engine._take_in, []

        def take_in_three(finished):
            held.extend([finished] if finished and finished.sampled else [])
            if len(held) == 3 or (held and engine._in_flight is None):
                parts = [jax.tree.map(itemgetter(slice(len(each.sampled))), each.wait()) for each in held]
                samples = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
                seats = [seat for each in held for seat in each.sampled]
                take_in(held[0]._replace(sampled=seats, wait=lambda: samples))
                held.clear()

        monkeypatch.setattr(engine, "_take_in", take_in_three)

    return rig


@pytest.mark.parametrize(("stream", "sizes"), [(True, [[1, 1]] * 4), (False, [[4, 4]])])
def test_a_step_returns_only_what_is_new(llm, stream, sizes):
    (whole,) = generate(llm, [tokens(9, 1)], greedy(4))
    request = llm._factory.from_prompt(prompt(tokens(9, 1)), greedy(4, n=2))
    steps = run(llm._core, [request], stream=stream)
    assert [[len(delta.token_ids) for delta in deltas] for deltas in steps] == sizes
    second = [delta for deltas in steps for delta in deltas if (delta.request, delta.index) == (request, 1)]
    assert [token for delta in second for token in delta.token_ids] == whole.outputs[0].token_ids
    assert [delta.finish_reason for delta in second] == [None] * (len(sizes) - 1) + ["length"]
    assert [len(delta.logprobs) for delta in second] == [size for size, _ in sizes]


def test_scoring_and_aborted_requests_end_with_one_delta(llm):
    engine, ids = llm._core, prompt(tokens(9, 1))
    scored, empty, aborted = (engine.factory.score(ids, each) for each in ([[5, 6], [7, 8]], [], [[5, 9], [8, 9]]))
    engine.submit([aborted])
    engine.abort([aborted, aborted])
    ends = [(d.request, d.finish_reason) for deltas in run(engine, [scored, empty], stream=True) for d in deltas]
    assert ends == [(aborted, "abort"), (empty, "stop"), (scored, "stop")]


def test_a_step_may_give_a_sequence_several_tokens(llm, oracle, three_at_once):
    three_at_once(llm._core)
    outputs = list(llm.stream(prompt(tokens(9, 1)), greedy(8)))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [3, 6, 8]
    assert llm.stats().generated_tokens == 8
    oracle.assert_right(outputs[-1:])


@pytest.mark.parametrize("ring", [0, RING])
@pytest.mark.parametrize("length", [4, 5, 6])
def test_tokens_after_a_stop_reach_neither_the_answer_nor_the_cache(make_llm, oracle, three_at_once, ring, length):
    (free,) = generate(oracle.llm, [tokens(40, 2)], greedy(12))
    answer = free.outputs[0].token_ids[:length]
    assert answer[-1] not in answer[:-1]

    llm = make_llm(ring=ring, snapshot_interval=2)
    three_at_once(llm._core)
    (result,) = generate(llm, [tokens(40, 2)], greedy(12, stop_token_ids=answer[-1:]))
    assert (result.outputs[0].token_ids, llm.stats().generated_tokens) == (answer, length)
    later = generate(llm, [continuation(result, 7, 8, 9)])
    assert 38 <= cached(later)[0] <= 40 + length
    oracle.assert_right(later)
    assert_nothing_is_held(llm)


def test_plain_tokens_verify_the_snapshots_before_them(make_llm):
    engine = make_llm(snapshot_interval=4)._core
    request = engine.factory.from_prompt(prompt(tokens(9, 1)), greedy(14, logprobs=None))
    (sequence,), leaves = request.sequences, {}
    engine.submit([request])
    while not engine.idle:
        engine.step()
        leaves[sequence.leaf.end] = sequence.leaf.verified  # as of the last step before the next leaf
    assert [leaves[end] for end in (12, 16, 20)] == [True] * 3


def test_a_plain_answer_takes_no_token_from_logits_that_are_not_finite(llm):
    request = llm._factory.from_prompt(prompt(tokens(9, 1)), greedy(30, logprobs=None))
    engine = llm._core
    engine.submit([request])
    while len(request.sequences[0].answer) < 3:
        engine.step()
    samples = engine._in_flight.wait()
    engine._in_flight = engine._in_flight._replace(wait=lambda: samples._replace(finite=np.zeros_like(samples.finite)))
    ((delta,),) = run(engine, [], stream=False)
    assert (len(delta.token_ids), delta.finish_reason, llm.stats().generated_tokens) == (3, "error", 3)

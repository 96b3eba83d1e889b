"""Decisions on a hybrid with a long memory, against each question and option as a whole prompt of its own."""

import asyncio
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from hybridlm import LLM, AsyncLLM, SamplingParams
from hybridlm.decisions.wording import Wording
from hybridlm.engine import branches, read_input, read_question, read_questions, with_question
from hybridlm.scheduler import Scheduler
from tests.demo import KETTLE
from tests.engine.support import assert_nothing_is_held, fill_pools_with_nan
from tests.photos import photo
from tests.vision_model import IMAGE_TEXT, write_vision_model

SIZES = {"max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 64, "kv_cache_tokens": 4096}
AWKWARD = ["red", "red wine", "red wine and a long name", "赤", "赤い", "लाल", "", True, "true"]
WORDS = ["red", "blue", "green", "oak", "steel", "wool", "small", "large", "new", "used", "box", "bag", "tin", "dust"]


def choice(values, instructions="What is the color?", **fields):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": v} for v in values], **fields}


def predicate(instructions="Is it red?"):
    return {"type": "predicate", "instructions": instructions}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("vision"))
    return LLM(folder, dtype="float32", enforce_eager=True, num_snapshot_slots=8, **SIZES)


@pytest.fixture
def fresh(engine):
    def make(**limits):
        engine.engine.step()
        engine._core.scheduler = Scheduler(replace(engine._core._limits, **limits))
        fill_pools_with_nan(engine)
        return engine

    return make


def whole_prompts(llm, messages, question):
    """For each option, the ids of a chat that asks only this question and gets that answer, and where it starts."""
    tokenizer, phrase = llm.get_tokenizer(), Wording().phrase(read_question(question, "question"))
    text = "".join(part if isinstance(part, str) else IMAGE_TEXT for part in phrase.parts)
    chat = tokenizer.apply_chat_template(
        with_question(messages, text), add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    start = tokenizer.encode(chat + phrase.opening)
    return [start + tokenizer.encode(f"{spelling}<|im_end|>") for spelling in phrase.spellings], len(start)


def expected(llm, messages, question, images=()):
    prompts, start = whole_prompts(llm, messages, question)
    salts = (f"alone {random.random()}" for _ in prompts)
    results = llm.generate(
        [
            {"prompt_token_ids": ids, "cache_salt": salt, "multi_modal_data": {"image": list(images)}}
            for ids, salt in zip(prompts, salts, strict=True)
        ],
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        use_tqdm=False,
    )
    totals = []
    for ids, result in zip(prompts, results, strict=True):
        scored = list(zip(result.prompt_logprobs, result.prompt_token_ids, strict=True))[start - len(ids) :]
        totals.append(sum(entry[token].logprob for entry, token in scored))
    return np.array(totals) - np.logaddexp.reduce(totals)


def logarithms(answer):
    if answer.type == "predicate":
        return np.log([answer.probability, 1 - answer.probability])
    return np.log([each.probability for each in answer.probabilities])


def distinct_tokens(llm, text, questions):
    """An option's last token is only scored."""
    prompts = sorted(ids[:-1] for question in questions for ids in whole_prompts(llm, read_input(text), question)[0])
    common = (sum(itertools.takewhile(bool, map(int.__eq__, one, other))) for one, other in itertools.pairwise(prompts))
    return sum(map(len, prompts)) - sum(common)


def decide(llm, *arguments, **keywords):
    """The first decision, and the tokens that the call computed."""
    before = llm.stats()
    decision = llm.decide(*arguments, use_tqdm=False, **keywords)[0]
    assert llm.stats().generated_tokens == before.generated_tokens
    return decision, llm.stats().prefill_tokens - before.prefill_tokens


def test_probabilities_are_those_of_whole_replies(fresh):
    levels = {"type": "score", "instructions": "How big is it?", "levels": [{"label": w} for w in ("1", "10", "100")]}
    llm, questions = fresh(), [choice(AWKWARD[:6]), predicate(), levels, choice(AWKWARD[5:]), predicate()]
    decision, computed = decide(llm, KETTLE, questions)
    assert computed == decision.usage.input_tokens == distinct_tokens(llm, KETTLE, questions)
    for answer, question in zip(decision.answers, questions, strict=True):
        assert np.exp(logarithms(answer)).sum() == pytest.approx(1, abs=1e-12)
        np.testing.assert_allclose(logarithms(answer), expected(llm, read_input(KETTLE), question), atol=2e-3, rtol=0)


def test_images_in_the_input_and_in_questions_are_encoded_once(fresh):
    llm, (first, second, third) = fresh(), (photo(64, 96, seed) for seed in range(3))
    messages = [{"role": "user", "content": [{"type": "image", "image": first}, {"type": "text", "text": KETTLE}]}]

    def compared_with(image):
        return choice(
            ["red", "oak"], [{"type": "input_image", "image_url": image}, {"type": "input_text", "text": "?"}]
        )

    questions = [compared_with(second), compared_with(third), choice(["red", "oak"])]
    before = llm.stats().images_encoded
    decision, computed = decide(llm, messages, questions)
    assert (llm.stats().images_encoded - before, computed) == (3, decision.usage.input_tokens)
    for answer, question, own in zip(decision.answers, questions, ([second], [third], []), strict=True):
        np.testing.assert_allclose(logarithms(answer), expected(llm, messages, question, [first, *own]), atol=2e-3)
    assert abs(logarithms(decision.answers[0]) - logarithms(decision.answers[1])).max() > 0.01


def many_questions(count, most_options, seed=0):
    """Half of them list the same options, as a boolean needs a list, and so share a long opening."""
    rng = random.Random(seed)
    phrases = [" ".join(words) for size in (1, 2, 3) for words in itertools.product(WORDS, repeat=size)]
    shared = [True, *rng.sample(phrases, most_options - 1)]
    return [
        choice(
            shared if index % 2 else rng.sample(phrases, rng.randint(2, most_options)),
            f"{rng.choice(['What', 'Which', 'How'])} is the {rng.choice(WORDS)} {index}?",
        )
        for index in range(count)
    ]


@pytest.mark.parametrize(("text", "limits"), [("Hi", {}), (KETTLE * 12, {"num_snapshot_slots": 4, "max_num_seqs": 3})])
def test_a_decision_that_is_queued_in_parts_computes_each_token_once(fresh, monkeypatch, text, limits):
    questions = many_questions(12, 12)
    at_once, _ = decide(fresh(), text, questions)
    monkeypatch.setattr(branches, "MIN_QUEUED", 1)
    llm = fresh(**limits)
    decision, computed = decide(llm, text, questions)
    assert decision.usage.input_tokens <= computed <= 1.02 * distinct_tokens(llm, text, questions)
    for ours, theirs in zip(decision.answers, at_once.answers, strict=True):
        np.testing.assert_allclose(logarithms(ours), logarithms(theirs), atol=2e-3, rtol=0)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("count", "most_options"), [(1, 255), *(pytest.param(400, most, marks=pytest.mark.slow) for most in (2, 255))]
)
def test_the_largest_decisions_compute_each_token_once(fresh, count, most_options):
    llm, questions = fresh(), many_questions(count + 1, most_options)[1:]
    decision, computed = decide(llm, KETTLE * 4, questions)
    assert len(decision.answers) == count
    assert computed <= 1.02 * distinct_tokens(llm, KETTLE * 4, questions)


def test_later_questions_find_the_input_in_the_cache(fresh):
    llm, text = fresh(), KETTLE * 3
    first, _ = decide(llm, text, [choice(["red", "oak"])])
    second, computed = decide(llm, text, [predicate()])
    cached = second.usage.input_tokens_details.cached_tokens
    assert first.usage.input_tokens_details.cached_tokens == 0
    assert cached == len(llm.get_tokenizer().encode(f"<|im_start|>user\n{text}"))
    assert computed <= second.usage.input_tokens - cached
    assert decide(llm, text, [predicate()], cache_salt="other")[0].usage.input_tokens_details.cached_tokens == 0


def test_a_later_request_does_not_wait_for_all_of_a_large_decision_and_an_abort_frees_it(fresh, monkeypatch):
    monkeypatch.setattr(branches, "MIN_QUEUED", 1)
    llm = fresh()
    core, asked = llm._core, read_questions(many_questions(40, 6))
    large, small = (core.factory.decide(read_input(KETTLE), questions) for questions in (asked, asked[:1]))
    core.submit([large])
    core.step()
    core.submit([small])
    llm.reset_prefix_cache()  # which must keep track of the questions that are yet to be queued
    while small.num_unfinished:
        core.step()
    assert len(large.branches.heralds) > 20
    core.abort([large])
    assert set(core.step().values()) == {large}
    with pytest.raises(RuntimeError, match="aborted before its options were scored"):
        large.decision()
    while not core.idle:
        core.step()
    assert not any(root.users for root in core.scheduler.cache.forest.roots.values())
    assert_nothing_is_held(llm)


def test_async_llm_gives_the_same_decisions_and_can_abort_them(fresh):
    llm, inputs, questions = fresh(), [KETTLE, "Color: blue"], [choice(["red", "blue"], name="color"), predicate()]
    blocking = llm.decide(inputs, questions, use_tqdm=False)
    threaded = AsyncLLM.around(llm._core)

    async def main():
        doomed = asyncio.create_task(threaded.decide(inputs, many_questions(400, 3), request_id="doomed"))
        await asyncio.sleep(0)
        await threaded.abort("doomed")
        with pytest.raises(RuntimeError, match="aborted"):
            await doomed
        assert await threaded.decide([], questions) == []
        return await threaded.decide(inputs, questions)

    try:
        decisions = asyncio.run(asyncio.wait_for(main(), 120))
    finally:
        threaded.shutdown()
    assert [each.answers[0].name for each in decisions] == ["color", "color"]
    for ours, theirs in zip(decisions, blocking, strict=True):
        np.testing.assert_allclose(logarithms(ours.answers[0]), logarithms(theirs.answers[0]), atol=2e-3, rtol=0)


def test_an_id_aborts_the_whole_call_even_after_its_first_input_is_answered(fresh):
    threaded = AsyncLLM.around(fresh()._core)

    def abort_the_rest(deltas):
        if deltas:
            threaded.thread.abort_ids(["call"])

    threaded.thread.observe = lambda deltas: asyncio.get_running_loop().call_soon(abort_the_rest, deltas)
    inputs = [f"{number} {KETTLE * 8}" for number in range(60)]
    try:
        with pytest.raises(RuntimeError, match="aborted before its options were scored"):
            asyncio.run(asyncio.wait_for(threaded.decide(inputs, [predicate()], request_id="call"), 120))
    finally:
        threaded.shutdown()

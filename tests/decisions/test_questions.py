"""Questions and answers in OpenAI's form, and the tokens of a decision under each family's kind of template."""

import math
from dataclasses import asdict

import openai.types
import pytest

from hybridlm.decisions.answers import answer
from hybridlm.decisions.wording import Wording
from hybridlm.engine import (
    FieldError,
    ModelInfo,
    RequestFactory,
    as_inputs,
    read_input,
    read_question,
    read_questions,
    with_question,
)
from tests.demo import KETTLE, MARKER, demo_llm
from tests.inputs.support import fresh_tokenizer
from tests.replies.support import TEMPLATES

COLOR = {"type": "choice", "name": "color", "instructions": "What is the color?", "choices": ["blue", "red"]}
SIZE = {"type": "score", "instructions": "How big is it?", "levels": [{"label": "small"}, "medium", "large"]}
RED = {"type": "predicate", "instructions": "Is it red?"}


def factory_for(template=None, max_model_len=512):
    tokenizer = fresh_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    ends = frozenset(tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    model = ModelInfo(tokenizer, len(tokenizer), ends, max_model_len, 0, True, str)
    return RequestFactory(model, MARKER, 0, find_boundary=True)


def test_answers_follow_from_the_options_log_probabilities():
    logs = [math.log(weight) - 900 for weight in (1, 5, 2)]  # which would underflow
    score = answer(read_question(SIZE, "size"), logs)
    assert (score.score, score.confidence) == pytest.approx((9 / 8, 5 / 8))
    assert [(each.value, each.label) for each in score.probabilities] == [(0, "small"), (1, "medium"), (2, "large")]
    chosen = answer(read_question(COLOR, "color"), logs[:2])
    assert (chosen.name, chosen.choice, chosen.confidence) == ("color", "red", pytest.approx(5 / 6))
    assert answer(read_question(RED, "red"), logs[:2]).probability == pytest.approx(1 / 6)
    assert answer(read_question(COLOR | {"choices": [True, "true"]}, "tie"), [-1.0, -1.0]).choice is True


def test_a_decision_has_the_fields_of_openais():
    (decision,) = demo_llm().decide(KETTLE, [COLOR, SIZE, RED], use_tqdm=False)
    assert openai.types.Decision.model_validate(asdict(decision), strict=True).model_dump() == asdict(decision)
    assert (decision.model, decision.answers[0].choice) == ("demo", "red")


def test_one_input_or_many():
    message = {"role": "user", "content": "a"}
    assert as_inputs("a") == ["a"] and as_inputs([message]) == [[message]] and as_inputs([]) == []
    assert as_inputs(iter(["a", [message]])) == ["a", [message]]


@pytest.mark.parametrize(
    ("questions", "param", "message"),
    [
        (COLOR, "questions", "must be a list"),
        ([], "questions", "1 to 400 items, but it has 0"),
        ([RED] * 401, "questions", "but it has 401"),
        ([RED, {"type": "Choise"}], "questions[1].type", "Did you mean choice?"),
        ([COLOR | {"choises": []}], "questions[0].choises", "Did you mean choices?"),
        ([RED | {"choices": ["a", "b"]}], "questions[0].choices", "Its fields are type, name, instructions."),
        ([RED | {"instructions": " "}], "questions[0].instructions", "is empty"),
        ([RED | {"instructions": "\ud800"}], "questions[0].instructions", "not valid Unicode"),
        ([RED | {"instructions": [{"type": "text"}]}], "questions[0].instructions[0].type", "must be input_text"),
        ([RED | {"name": 3}], "questions[0].name", "must be a string, not 3"),
        ([COLOR | {"choices": None}], "questions[0].choices", "but it is missing"),
        ([COLOR | {"choices": ["a"]}], "questions[0].choices", "2 to 255 items"),
        ([COLOR | {"choices": list(map(str, range(256)))}], "questions[0].choices", "but it has 256"),
        ([COLOR | {"choices": ["a", {"value": "a"}]}], "questions[0].choices[1].value", "'a' twice"),
        ([COLOR | {"choices": [True, 1]}], "questions[0].choices[1].value", "a string or a boolean, not 1"),
        ([SIZE | {"levels": [True, False]}], "questions[0].levels[0].label", "must be a string"),
    ],
)
def test_bad_questions_are_refused_by_name(questions, param, message):
    with pytest.raises(FieldError) as caught:
        read_questions(questions)
    assert caught.value.param == param and message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "choices", "message"),
    [
        (KETTLE, ["\u00e9", "e\u0301"], "have the same tokens"),
        (KETTLE, ["red", f"r{MARKER}ed"], "have the same tokens"),
        (KETTLE, ["red", "red<|im_end|>dish"], "contains a token that ends the model's turn"),
        (KETTLE, ["red", "blue " * 300], r"questions\[1\] \('color'\): The input's \d+ tokens, the question's"),
        (KETTLE * 40, ["red", "blue"], "max_model_len leaves room for 511"),
    ],
    ids=["composed", "marker", "end token", "long option", "long input"],
)
def test_options_that_the_model_could_not_tell_apart_or_hold_are_refused(text, choices, message):
    with pytest.raises(ValueError, match=message):
        factory_for().decide(read_input(text), read_questions([RED, COLOR | {"choices": choices}]))


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        (None, "assistant\n<think>\n\n</think>\n\n", "<|im_end|>"),
        (TEMPLATES["granite"], "[role]assistant[/role]", "<|im_end|>"),
        (TEMPLATES["nemotron 3"], "assistant\n<think></think>", "<|im_end|>"),
        (TEMPLATES["nemotron nano 2"], "assistant\n<think>\n\n</think>\n\n", "<|im_end|>"),
        (TEMPLATES["smollm2"].replace("<|im_end|>", "{{ '\n' }}<|endoftext|>"), "assistant\n", "\n<|endoftext|>"),
    ],
)
def test_an_option_is_a_whole_answer_outside_any_thought(template, before, after):
    factory = factory_for(template)
    request = factory.decide(read_input(KETTLE), read_questions([COLOR]))
    (trie,), decode = request.candidates, factory.model.tokenizer.decode
    assert decode(request.prompt.token_ids).endswith(KETTLE)
    assert decode(trie.stem).endswith(before)
    assert [decode(option) for option in trie._candidates] == [f"blue{after}", f"red{after}"]


@pytest.mark.parametrize("text", [KETTLE, "It costs $35.", "  edges \n\n", "", "QUESTION_HERE?", "日本"])
@pytest.mark.parametrize("role", ["user", "system"])
def test_the_tokens_are_those_of_a_chat_that_asks_the_question_alone(text, role):
    factory, messages = factory_for(), [{"role": role, "content": text}]
    request = factory.decide(messages, [question := read_question(COLOR, "color")])
    asked = with_question(messages, "".join(Wording().phrase(question).parts))
    chat = factory.from_chat(asked, None, chat_template_kwargs={"enable_thinking": False})
    assert request.prompt.token_ids + request.candidates[0].stem == chat.prompt.token_ids

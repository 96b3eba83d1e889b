from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlm.inputs import PromptEncoder
from hybridlm.inputs.boundary import MAX_PREFILLED_TOKENS
from tests.inputs.support import M, demo_tokenizer, fresh_tokenizer, ids_of, make_encoder, seeded, texts

THINKING = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
QUESTION = [{"role": "user", "content": "What color is the desk?"}]
CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"
RAISES = "{% if not add_generation_prompt %}{{ raise_exception('No.') }}{% endif %}"
NO_PREFIX = "{% if not add_generation_prompt %}The end.{% endif %}"


@pytest.fixture(scope="module")
def encoder():
    return make_encoder(find_boundary=True)


def render(messages, **options):
    return demo_tokenizer().apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True, **options})


def with_template(template):
    tokenizer = fresh_tokenizer()
    tokenizer.chat_template = template
    return make_encoder(tokenizer, find_boundary=True)


def stable(prompt):
    return prompt.token_ids[: prompt.boundary]


def is_plain(prompt):
    return prompt.boundary == len(prompt.token_ids) - 1


def extends(prompt, earlier):
    return prompt.boundary > earlier.boundary and prompt.token_ids[: earlier.boundary] == stable(earlier)


@pytest.mark.parametrize("variables", THINKING)
@pytest.mark.parametrize("calls", [0, 2])
@pytest.mark.parametrize("form", ["chat", "text", "ids"])
def test_the_next_turn_starts_with_the_boundary(encoder, variables, calls, form):
    messages, tools = [], TOOLS if calls else None

    def ask():
        text = render(messages, tools=tools, **variables)
        if form == "chat":
            prompt = encoder.encode_chat(messages, tools=tools, chat_template_kwargs=variables)
        else:
            prompt = encoder.encode(text if form == "text" else {"prompt_token_ids": ids_of(text)})
        assert prompt.token_ids == ids_of(text)
        assert stable(prompt) == ids_of(render(messages, tools=tools, add_generation_prompt=False))
        return prompt

    previous = None
    for turn in range(10):
        messages.append({"role": "user", "content": f"What color is desk {turn}?"})
        opening = step = ask()
        # A user message removes the think blocks of a tool loop, so it extends the prompt from before the loop.
        assert previous is None or extends(opening, previous)
        for _ in range(calls):
            call = {"function": {"name": "look_up", "arguments": {"desk": turn}}}
            messages.append({"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call]})
            messages.append({"role": "tool", "content": "red"})
            earlier, step = step, ask()
            assert extends(step, earlier)
        messages.append({"role": "assistant", "content": "Red.", "reasoning_content": "It is red."})
        previous = opening


SWITCHED_BY_TEXT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}"
    "<|im_start|>assistant\n{{ '<think></think>' if '/no_think' in messages[0].content else '<think>\n' }}{% endif %}"
)
ALWAYS_ASKS = (
    "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}<|im_start|>assistant:{% endif %}{% endfor %}"
    "{{ '<think>\n' if 'True' in messages[0].content else '<think></think>' if 'False' in messages[0].content }}"
)


@pytest.mark.parametrize(
    ("template", "switch"),
    [(SWITCHED_BY_TEXT, "/no_think"), (ALWAYS_ASKS, "{'reasoning': True}"), (ALWAYS_ASKS, "{'reasoning': False}")],
)
def test_templates_that_switch_thinking_in_a_message_as_nemotrons_do(template, switch):
    encoder, first = with_template(template), [{"role": "system", "content": f"Be brief. {switch}"}, *QUESTION]
    turns = [first, [*first, {"role": "assistant", "content": "Red."}, *QUESTION]]
    for encode in (encoder.encode_chat, lambda messages: encoder.encode(render(messages, chat_template=template))):
        earlier, later = map(encode, turns)
        assert extends(later, earlier)


def test_markers_do_not_move_it(encoder):
    marked = [{"role": "user", "content": f"What col{M}or is the desk?{M}"}]
    expected = encoder.encode_chat(QUESTION)
    for prompt in (
        encoder.encode_chat(marked),
        encoder.encode(render(marked) + M),
        encoder.encode({"prompt_token_ids": ids_of(render(marked) + M)}),
        with_template(M + demo_tokenizer().chat_template + M).encode(render(QUESTION)),
    ):
        assert replace(prompt, checkpoints=()) == expected


def test_a_marker_beside_trimmed_space_with_a_requests_own_template(encoder):
    template = "{{ messages[0].content | trim }}{% if add_generation_prompt %}<|im_end|>Answer:{% endif %}"
    prompt = encoder.encode_chat([{"role": "user", "content": f"The desk {M}"}], chat_template=template)
    assert stable(prompt) == ids_of("The desk")


@pytest.mark.parametrize("fault", [RAISES, NO_PREFIX])
def test_a_template_that_is_of_no_help_falls_back_to_the_rule_for_ids(encoder, fault):
    template = fault + demo_tokenizer().chat_template
    assert encoder.encode_chat(QUESTION, chat_template=template) == encoder.encode_chat(QUESTION)
    assert is_plain(with_template(template).encode_chat(QUESTION))


@pytest.mark.parametrize("template", [CONTENTS, "{% if add_generation_prompt %}What is it?{% endif %}"])
def test_all_or_none_of_the_prompt_is_no_boundary(encoder, template):
    assert is_plain(encoder.encode_chat(QUESTION, chat_template=template))


def test_a_boundary_inside_a_token_is_refused(encoder):
    assert len(ids_of(" the")) == 1
    template = CONTENTS + "{% if add_generation_prompt %}e color of it{% endif %}"
    assert is_plain(
        encoder.encode_chat([{"role": "user", "content": "<|im_start|>What is th"}], chat_template=template)
    )


pieces = st.lists(texts | st.sampled_from(["<|im_end|>", "<think>", "<|im_", "end|>"]), max_size=4).map("".join)


@seeded
@given(history=pieces, tail=pieces)
def test_offsets_agree_with_tokenizing_twice(encoder, history, tail):
    history, template = "What " + history, CONTENTS + "{% if add_generation_prompt %}{{ tail }}{% endif %}"
    prompt = encoder.encode_chat(
        [{"role": "user", "content": history}], chat_template=template, chat_template_kwargs={"tail": tail}
    )
    head, whole = ids_of(history), ids_of(history + tail)
    assert stable(prompt) == (head if head != whole and whole[: len(head)] == head else whole[:-1])


def test_a_long_chat_is_tokenized_once(encoder):
    kind, messages = type(demo_tokenizer()), QUESTION * 50
    with patch.object(kind, "_encode_plus", autospec=True, side_effect=kind._encode_plus) as spy:
        encoder.encode_chat(messages)
    assert "".join(call.kwargs.get("text") or "".join(call.args[1:2]) for call in spy.mock_calls) == render(messages)


@pytest.mark.parametrize("variables", THINKING)
def test_a_short_start_of_the_answer_may_follow(encoder, variables):
    text, expected = render(QUESTION, **variables), encoder.encode_chat(QUESTION).boundary
    [word] = ids_of(" the")
    assert encoder.encode(text + "The desk is").boundary == expected
    assert encoder.encode({"prompt_token_ids": ids_of(text) + [word] * MAX_PREFILLED_TOKENS}).boundary == expected
    assert is_plain(encoder.encode({"prompt_token_ids": ids_of(text) + [word] * (MAX_PREFILLED_TOKENS + 1)}))


def test_a_chat_with_no_generation_prompt_follows_the_rule_for_ids(encoder):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert is_plain(encoder.encode_chat(messages, add_generation_prompt=False))
    continued = encoder.encode_chat(messages, add_generation_prompt=False, continue_final_message=True)
    assert continued.boundary == encoder.encode_chat(QUESTION).boundary


def test_a_generation_prompt_of_ordinary_tokens_counts_only_at_the_end():
    encoder = with_template(CONTENTS + "{{ '\\n' }}{% if add_generation_prompt %}Answer:{% endif %}")
    assert stable(encoder.encode("What is it?\nAnswer:")) == ids_of("What is it?\n")
    assert is_plain(encoder.encode("What is it?\nAnswer: the desk"))


def test_other_prompts_keep_all_but_the_last_token(encoder):
    generation_prompt = render(QUESTION).removeprefix(render(QUESTION, add_generation_prompt=False))
    assert is_plain(encoder.encode("What color is the desk?"))
    assert is_plain(encoder.encode(generation_prompt))
    assert encoder.encode({"prompt_token_ids": [5]}).boundary is None


def test_no_template_and_no_tokenizer():
    assert is_plain(with_template(None).encode(render(QUESTION)))
    bare = PromptEncoder(None, vocab_size=10, max_prompt_tokens=10, marker=M, find_boundary=True)
    assert [bare.encode({"prompt_token_ids": range(length)}).boundary for length in (1, 2, 9)] == [None, 1, 8]


@pytest.mark.parametrize("on", [False, True])
def test_what_is_rendered(on):
    tokenizer = demo_tokenizer()
    with patch.object(type(tokenizer), "apply_chat_template", wraps=tokenizer.apply_chat_template) as spy:
        encoder = make_encoder(find_boundary=on)
        assert spy.called == on
        spy.reset_mock()
        chat = encoder.encode_chat(QUESTION)
        prompts = [chat, encoder.encode("What is it?"), encoder.encode({"prompt_token_ids": chat.token_ids})]
    assert spy.call_count == 1 + on
    assert all((prompt.boundary is not None) == on for prompt in prompts)

import numpy as np
import pytest

from hybridlm.inputs import PromptEncoder, TokenizedPrompt
from tests.inputs.support import M, demo_tokenizer, fresh_tokenizer, make_encoder

USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def encoder():
    return make_encoder(limit=50)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        (M * 2, "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ("1" * 51, "max_model_len"),
        ({"prompt_token_ids": [1] * 51}, "max_model_len"),
        ("a\ud800", "surrogate"),
        (None, "must be a string"),
        (b"a", "must be a string"),
        ([1, 2], "must be a string"),
        ({}, "needs 'prompt'"),
        ({"prompt": 1}, "must be a string"),
        ({"prompt": "a", "x" * 9999: 1}, "Unknown key"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "Images are not supported: the model has no vision tower"),
        *(({"prompt_token_ids": [1, bad]}, "vocabulary") for bad in (-1, 10**6, 2**200)),
        *(({"prompt_token_ids": [1, bad]}, "integers") for bad in (True, np.True_, 1.0, "1", None, [1])),
        *(({"prompt_token_ids": bad}, "integers") for bad in ("12", b"12", 1, {1}, np.ones(2), np.ones((1, 2), int))),
        ({"prompt": "12", "checkpoint_positions": [3]}, "past the end"),
        ({"prompt_token_ids": [1], "checkpoint_positions": [2]}, "past the end"),
        ({"prompt": "12", "checkpoint_positions": [-1]}, "negative"),
        ({"prompt": "12", "checkpoint_positions": [1] * 17}, "too many"),
        *(({"prompt": "12", "checkpoint_positions": bad}, "integers") for bad in (1, [True], [1.0])),
        *(({"prompt": "a", "cache_salt": bad}, "cache_salt") for bad in ("", 1, b"a", "\ud800")),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_prompts(encoder, prompt, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        encoder.encode(prompt)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"messages": []}, "empty"),
        ({"messages": "a"}, "list of dicts"),
        ({"messages": ["a"]}, r"messages\[0\]"),
        ({"messages": [[USER]]}, r"messages\[0\]"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{**USER, "content": 1}]}, "content"),
        ({"messages": [{**USER, "content": [1]}]}, "part"),
        ({"messages": [{**USER, "content": [{"type": "text"}]}]}, "'text'"),
        ({"messages": [{**USER, "content": [{"type": "file"}]}]}, "'file'.* not supported"),
        ({"messages": [{**USER, "content": [{"image": b""}]}]}, "Images are not supported"),
        ({"messages": [{**USER, "content": [{"video": "a"}]}]}, "video.* not supported"),
        ({"messages": [{**USER, "content": [{"type": "input_audio"}]}]}, "audio.* not supported"),
        ({"messages": [{**USER, "content": "\udc00"}]}, "surrogate"),
        ({"messages": [{**USER, "content": "1" * 50}]}, "max_model_len"),
        ({"messages": [{**USER, "reasoning_content": 1}]}, "reasoning_content"),
        ({"messages": [{**USER, "tool_calls": 1}]}, "tool_calls"),
        ({"messages": [{**USER, "tool_calls": [{}]}]}, "name"),
        ({"messages": [{**USER, "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "JSON"),
        ({"messages": [{**USER, "tool_calls": [{"name": "f", "arguments": "[1]"}]}]}, "JSON object"),
        ({"messages": [{**USER, "role": "x" * 9999}]}, "template failed"),
        ({"messages": [{**USER, "role": "system"}]}, "no user message"),
        ({"tools": {"name": "f"}}, "tools"),
        ({"chat_template": 1}, "chat_template"),
        ({"chat_template": "{% if %}"}, "template failed"),
        ({"chat_template": "{{ 1 + 'a' }}"}, "template failed"),
        ({"chat_template": "{# #}" + M}, "empty"),
        ({"chat_template": "a_file.jinja"}, "text of a Jinja template"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ({"continue_final_message": True}, "add_generation_prompt"),
        ({"cache_salt": ""}, "cache_salt"),
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_bad_chats(encoder, arguments, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        encoder.encode_chat(**{"messages": [USER], **arguments})
    assert len(str(caught.value)) < 300


def test_a_chat_that_contains_itself(encoder):
    messages = []
    messages.append(messages)
    with pytest.raises(ValueError, match="nested"):
        encoder.encode_chat(messages)


def test_a_missing_template():
    tokenizer = fresh_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="chat_template"):
        make_encoder(tokenizer).encode_chat([USER])


def test_the_tokenizers_own_ids_must_be_in_the_vocabulary():
    encoder = PromptEncoder(demo_tokenizer(), vocab_size=3, max_prompt_tokens=50, marker=M)
    with pytest.raises(ValueError, match="vocabulary"):
        encoder.encode("the color")


def test_without_a_tokenizer_only_ids_work():
    encoder = PromptEncoder(None, vocab_size=10, max_prompt_tokens=50, marker=M)
    assert encoder.encode({"prompt_token_ids": [0, 9], "checkpoint_positions": [1]}) == TokenizedPrompt([0, 9], (1,))
    with pytest.raises(ValueError, match="vocabulary"):
        encoder.encode({"prompt_token_ids": [10]})
    with pytest.raises(ValueError, match="no tokenizer"):
        encoder.encode("a")
    with pytest.raises(ValueError, match="no tokenizer"):
        encoder.encode_chat([USER])

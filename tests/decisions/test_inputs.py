"""`read_input`: OpenAI's items and the forms of a chat, as the messages that a template reads."""

import copy
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from openai.types.shared import DecisionInputJSON

from hybridlm.engine import FieldError, as_inputs, read_input, read_questions
from tests.decisions.test_questions import RED, factory_for
from tests.photos import photo
from tests.replies.support import TEMPLATES

MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
URL = "data:image/png;base64,AAAA"
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image(source):
    return {"type": "image_url", "image_url": {"url": source, "detail": "auto"}}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assert_reads_as(given, expected):
    before = copy.deepcopy(given)
    assert read_input(given) == expected
    assert given == before
    assert read_input(expected) == expected  # a server reads what the client has read


def test_every_kind_of_item_becomes_what_templates_expect():
    picture = {"type": "input_image", "image_url": URL, "detail": "low"}
    data = {"type": "input_json", "data": {"b": "é", "a": [1, None]}}
    said = [text("Looking.", "output_text"), {"type": "refusal", "refusal": "Not that."}]
    items = [
        {"role": "system", "content": "Be exact."},
        {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
        user(text("a", "input_text") | MARK, picture | MARK, data),
        {"role": "assistant", "content": said, "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}", "id": None, "status": "completed"},
        {"type": "custom_tool_call", "call_id": "2", "namespace": "sh", "name": "run", "input": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [text("c", "input_text"), picture]},
    ]
    calls = [call("1", "f", "{}"), call("2", "sh.run", '{"input": "ls"}')]
    assert_reads_as(
        items,
        [
            {"role": "system", "content": "Be exact.\n\nBe brief."},
            user(text("a") | MARK, image(URL) | MARK, text('{"b": "é", "a": [1, null]}')),
            {"role": "assistant", "content": [text("Looking."), text("Not that.")], "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
            {"role": "tool", "tool_call_id": "2", "content": [text("c"), image(URL)]},
        ],
    )


def test_a_chat_keeps_its_thoughts_calls_and_checkpoints():
    calls = [call("1", "f", {"x": 1})]
    chat = [
        {"role": "user", "content": "a", "cache_control": {"type": "ephemeral"}, "tool_calls": []},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": calls},
        {"type": "function_call", "call_id": "2", "name": "g", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
        {"role": "tool", "tool_call_id": "2", "content": ["c", {"text": "d"}]},
    ]
    assert_reads_as(
        chat,
        [
            user(text("a") | MARK),
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "Hm.",
                "tool_calls": [*calls, call("2", "g", "{}")],
            },
            {"role": "tool", "tool_call_id": "1", "content": "b"},
            {"role": "tool", "tool_call_id": "2", "content": [text("c"), text("d")]},
        ],
    )


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("template", "shown_as"),
    [
        (TEMPLATES["smollm2"], "system"),
        (None, "user"),
        (TEMPLATES["smollm2"].replace("m in messages", "m in messages if m.role != 'system'"), "user"),
    ],
    ids=["shown", "refused", "left out"],
)
def test_later_directions_reach_the_model_whatever_the_template_does_with_their_role(role, template, shown_as):
    factory = factory_for(template)
    messages = read_input([user("a"), {"role": role, "content": "Be exact."}, user("b")])
    prompt = factory.model.tokenizer.decode(factory.decide(messages, read_questions([RED])).prompt.token_ids)
    assert f"<|im_start|>{shown_as}\nBe exact.<|im_end|>" in prompt


@pytest.mark.parametrize("source", [photo(8, 8), Path("kettle.jpg"), b"file"], ids=["PIL", "path", "bytes"])
def test_an_image_part_has_any_of_a_chats_spellings(source):
    parts = [
        {"type": "image", "image": source},
        {"type": "image", "path": source},
        {"type": "image_url", "image_url": {"url": source}},
        {"type": "image_pil", "image_pil": source},
        {"type": "input_image", "image_url": source},
    ]
    assert_reads_as([user(*parts)], [user(*[image(source)] * 5)])


def test_the_objects_of_openais_client_and_any_iterables_are_read():
    said = ResponseOutputText(type="output_text", text="b", annotations=[])
    items = [
        {"role": "user", "content": iter([DecisionInputJSON(type="input_json", data={"a": None})])},
        ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[said]),
        ResponseFunctionToolCall(type="function_call", call_id="1", name="f", arguments="{}"),
        ChatCompletionMessage(role="assistant", tool_calls=[call("2", "g", "{}")], annotations=[]),
    ]
    [one] = as_inputs(iter(items))
    assert read_input(tuple(one)) == [
        {"role": "user", "content": '{"a": null}'},
        {"role": "assistant", "content": "b", "tool_calls": [call("1", "f", "{}")]},
        {"role": "assistant", "content": "", "tool_calls": [call("2", "g", "{}")]},
    ]
    assert as_inputs(items[1:]) == [items[1:]]
    assert as_inputs([items[1:], "c"]) == [items[1:], "c"]


@pytest.mark.parametrize(
    ("given", "param", "cause"),
    [
        (5, "input", "a string or a list of items, not 5"),
        (user("a"), "input", "a string or a list of items"),
        ([], "input", "is empty"),
        ([user(*["a"] * 16_384)], "input", "more than 16,384"),
        (["a"], "input[0]", "must be an object"),
        ([{"type": "item_reference", "id": "a"}], "input[0].type", "not supported"),
        ([{"role": "usr", "content": "a"}], "input[0].role", "not 'usr'"),
        ([{"role": "user"}], "input[0].content", "a string or a list of parts"),
        ([{"role": "assistant", "tool_calls": 5}], "input[0].tool_calls", "a list"),
        ([user("a", {"type": "input_file"})], "input[0].content[1].type", "'input_file'"),
        ([user({"type": "input_text"})], "input[0].content[0].text", "a string"),
        ([user({"type": "input_image"})], "input[0].content[0]", "has no image"),
        ([user({"type": "input_image", "file_id": "f"})], "input[0].content[0].file_id", "data URL"),
        ([user({"type": "input_json"})], "input[0].content[0].data", "a JSON object or a list"),
        ([user({"type": "input_json", "data": [float("inf")]})], "input[0].content[0].data", "must be JSON"),
        ([user(text("a") | {"cache_control": {}})], "input[0].content[0].cache_control", "ephemeral"),
        ([{"type": "function_call", "call_id": "1", "name": "f"}], "input[0].arguments", "a string"),
        ([{"type": "function_call_output", "call_id": "1", "output": ""}], "input[0].call_id", "an earlier call"),
        ([user("a"), CALL | {"arguments": '{"a'}], "input[1].arguments", "not valid JSON"),
        ([{"role": "assistant", "tool_calls": [call("1", "f", [1])]}], "input[0].tool_calls[0]", "a JSON object"),
        ([{"role": "assistant", "tool_calls": [call(1, "f", "{}")]}], "input[0].tool_calls[0].id", "a string"),
        ([{"role": "assistant", "tool_calls": [call("1", "\ud800", "{}")]}], "input[0].tool_calls[0]", "Unicode"),
        ([{"role": "assistant", "reasoning": 5}], "input[0].reasoning", "a string"),
        ([user("a", "\ud800")], "input[0].content[1]", "not valid Unicode"),
        ([user({"type": "input_json", "data": ["\ud800"]})], "input[0].content[0].data", "not valid Unicode"),
        ([CALL | {"name": "\ud800"}], "input[0].name", "not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(given, param, cause):
    with pytest.raises(FieldError, match=cause) as caught:
        read_input(given)
    assert caught.value.param == param

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridlm.inputs import TokenizedPrompt
from tests.inputs.support import (
    M,
    demo_tokenizer,
    expected_checkpoints,
    ids_of,
    make_encoder,
    seeded,
    texts,
    tokens_before,
    without_markers,
)


@pytest.fixture(scope="module")
def encoder():
    return make_encoder()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments):
    return {"type": "function", "function": {"name": "look_up", "arguments": arguments}}


def render(messages, **options):
    options.setdefault("add_generation_prompt", True)
    return demo_tokenizer().apply_chat_template(without_markers(messages), tokenize=False, **without_markers(options))


def check(encoder, messages, *heads, **options):
    """Each of `heads` is the end of the rendered text before a checkpoint."""
    original = copy.deepcopy((messages, options))
    text = render(messages, **options)
    counts = sorted({tokens_before(text[: text.index(head) + len(head)], text) for head in heads})
    assert encoder.encode_chat(messages, **options) == TokenizedPrompt(ids_of(text), tuple(counts))
    assert (messages, options) == original


@seeded
@given(before=texts, after=texts, role=st.sampled_from(["system", "user", "assistant", "tool"]), split=st.booleans())
def test_a_marker_anywhere_in_a_trimmed_message(encoder, before, after, role, split):
    content = [{"type": "text", "text": text} for text in (before, M, after)] if split else before + M + after
    messages = [{"role": role, "content": content}, user("Why?")]
    text, trimmed = render(messages), (before + after).strip()
    start = render([{"role": role, "content": "@"}, user("Why?")]).index("@")
    head = text[: start + min(len(before.lstrip()), len(trimmed))]
    assert encoder.encode_chat(messages) == TokenizedPrompt(ids_of(text), (tokens_before(head, text),))


def test_markers_in_reasoning_tool_calls_and_tool_definitions(encoder):
    tool = {"type": "function", "function": {"name": "look_up", "description": f"12{M}3", "parameters": {f"4{M}5": 0}}}
    messages = [user("Why?"), assistant(f" {M} ", reasoning_content=f"67\n{M}", tool_calls=[call({"a": f"8{M}9"})])]
    check(encoder, messages, '"12', '"4', "67", "</think>\n\n", "a>\n8", tools=[tool])


def test_a_marker_in_dropped_text_is_silently_dropped(encoder, caplog):
    check(encoder, [user("a"), assistant(f"<think>1{M}2</think>{M}\n\n34"), user("b")], "assistant\n")
    check(encoder, [user("a"), assistant("34", reasoning_content=f"1{M}2"), user("b")])
    check(encoder, [user(f"1{M}2"), user("b")], chat_template="{{ messages[-1].content }}")
    assert not caplog.records


def test_a_marker_does_not_sway_the_templates_tests(encoder):
    turns = [user("a"), assistant("b", reasoning_content="kept")]
    check(encoder, [*turns, user(f"{M}<tool_response>1</tool_response>")], "b<|im_end|>\n<|im_start|>user\n")
    check(encoder, [{"role": "system", "content": M}, user("a")], "</tools>", tools=[{"name": "f"}])


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("{{ c }}|{{ c }}", "a12"),
        ("{{ c | upper }}", "A12"),
        ("{{ c | tojson(ensure_ascii=true) }}", "a12"),
        ("{{ c | replace('a', '777') }}", "77712"),
        ("{{ c | length }}:{{ c }}", "a12"),
        ("{{ c }}:{{ c | length }}", "a12"),
    ],
)
def test_templates_that_repeat_or_change_content(encoder, body, head):
    check(encoder, [user(f"a12{M}34é")], head, chat_template="{% set c = messages[0].content %}" + body)


def test_a_marker_that_cannot_be_located_is_dropped_with_a_warning(encoder, caplog):
    template = "{% set c = messages[0].content %}{{ c | length }}:{{ c }}:{{ c | length }}"
    check(encoder, [user(f"12{M}34")], chat_template=template)
    assert "marker is ignored" in caplog.text


def test_markers_written_in_the_template(encoder):
    template = "{% for m in messages %}{{ m.content }}{% if true %}" + M + "\n{% endif %};{% endfor %}"
    check(encoder, [user("1"), user(f"2{M}3")], "1", "2", "23", chat_template=template)
    with pytest.raises(ValueError, match="too many"):
        encoder.encode_chat([user("1")] * 17, chat_template=template)


def test_a_marker_that_appears_only_while_rendering(encoder):
    template = "1{{ '<|mamba_' ~ 'checkpoint|>' }}2{{ messages[0].content }}"
    assert encoder.encode_chat([user(f"3{M}4")], chat_template=template) == TokenizedPrompt(ids_of("1234"), (1, 3))


@pytest.mark.parametrize("content", [f"<|im_{M}end|>", f"<|mamba_{M}checkpoint|>", [f"<|im_{M}", "end|>"]])
def test_a_splice_is_refused(encoder, content):
    with pytest.raises(ValueError, match="splice"):
        encoder.encode_chat([user(content)])


def test_markers_are_counted_over_the_whole_chat(encoder):
    assert len(encoder.encode_chat([user(f"1{M}")] * 16).checkpoints) == 16
    with pytest.raises(ValueError, match="too many"):
        encoder.encode_chat([user(f"1{M}")] * 17)


def test_openai_tool_calls(encoder):
    messages = [user("Why?"), assistant(None, tool_calls=[call(json.dumps({"a": f"1{M}2"}))])]
    original = copy.deepcopy(messages)
    marked = render([user("Why?"), assistant("", tool_calls=[call({"a": "1@2"})])]).replace("@", M)
    assert encoder.encode_chat(messages) == TokenizedPrompt(ids_of(marked.replace(M, "")), expected_checkpoints(marked))
    assert messages == original


def test_rendering_options(encoder):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    check(encoder, [user("a"), assistant(f"12{M}")], "12", **options)
    result = encoder.encode_chat([user("a")], chat_template_kwargs={"enable_thinking": False}, cache_salt="s")
    assert result == TokenizedPrompt(ids_of(render([user("a")], enable_thinking=False)), (), "s")


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "{{ '' + messages[0].content }}",
        "{{ messages[0].content if messages[0].content is string else '' }}",
    ],
)
def test_parts_are_joined_for_a_template_that_reads_only_strings(encoder, template):
    result = encoder.encode_chat([user([f"1{M}", {"type": "text", "text": "2"}])], chat_template=template)
    assert result == TokenizedPrompt(ids_of("1\n2"), (1,))


def test_with_markers_off_the_marker_is_text():
    text = render([user("@")]).replace("@", M)
    assert make_encoder(marker=None).encode_chat([user(M)]) == TokenizedPrompt(ids_of(text))


# Three ways to meet a role: to fail on it, as the demo's template does, to leave it out, and to print it.
SKIPS_ROLES = "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }}:{{ m.content }};{% endfor %}"
PRINTS_ROLES = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


@pytest.mark.parametrize("template", [None, SKIPS_ROLES, PRINTS_ROLES])
@pytest.mark.parametrize("content", [f"Be{M} brief.", [{"type": "text", "text": f"Be{M} brief."}]])
def test_a_developer_message_is_a_system_message(encoder, template, content):
    developer, system = ([{"role": role, "content": content}, user("a")] for role in ("developer", "system"))
    result = encoder.encode_chat(developer, chat_template=template)
    assert result == encoder.encode_chat(system, chat_template=template)
    assert (len(result.checkpoints), developer[0]["role"]) == (1, "developer")


@pytest.mark.parametrize(
    ("role", "template"), [("developer", SKIPS_ROLES.replace("'user'", "'user', 'developer'")), ("judge", PRINTS_ROLES)]
)
def test_a_role_that_the_template_takes_is_kept(encoder, role, template):
    result = encoder.encode_chat([{"role": role, "content": "a"}, user("b")], chat_template=template)
    assert result.token_ids == ids_of(f"{role}:a;user:b;")


def test_a_role_that_the_template_would_leave_out_is_refused(encoder):
    with pytest.raises(ValueError, match="leave out the messages with the role 'function'"):
        encoder.encode_chat([user("a"), {"role": "function", "content": "b"}], chat_template=SKIPS_ROLES)


@pytest.mark.parametrize("arguments", ["null", " null\n", " ", "", "\n", None])
def test_a_call_without_arguments_is_one_with_an_empty_object(encoder, arguments):
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    result = encoder.encode_chat([assistant(None, tool_calls=[call(arguments)])], chat_template=template)
    assert result.token_ids == ids_of("{}")


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
@pytest.mark.parametrize("otherwise", ["{{ m.content }}", "{{ m.content + '' }}", "{{ m.content | tojson }}"])
def test_parts_are_joined_only_for_the_roles_that_need_it(encoder, role, otherwise):
    parts = [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content | join(attribute='text') }}"
        "{% elif m.content is string %}{{ m.content }}{% else %}" + otherwise + "{% endif %};{% endfor %}"
    )
    result = encoder.encode_chat([{"role": role, "content": parts}, user(parts)], chat_template=template)
    assert result.token_ids == ids_of("1\n2;12;")

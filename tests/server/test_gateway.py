"""The `openai` client, through the real gateway."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import openai
import pytest

from hybridlm import SamplingParams
from hybridlm.loading.model_files import DEMO_FOLDER
from tests.demo import EXAMPLE, MARKER
from tests.server.support import ANSWERS, COLOR_SCHEMA, LISTING, QUESTIONS, Server, fetch, until

ASKED = [question.removeprefix("Question: ").removesuffix("\nAnswer:") for question in QUESTIONS]
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}


def connect(url):
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def chat(client, messages, temperature=0, **settings):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return client.chat.completions.create(model="shop", messages=messages, temperature=temperature, **settings)


def final_choices(client, stream, question, **settings):
    settings = {"temperature": 0, **settings}
    if not stream:
        return chat(client, question, **settings).choices
    messages = [{"role": "user", "content": question}]
    with client.chat.completions.stream(model="shop", messages=messages, **settings) as events:
        return events.until_done().current_completion_snapshot.choices


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def client(server):
    client = connect(server.base_url)

    def serves():
        with suppress(openai.InternalServerError):  # the gateway is seconds behind on the engine's health
            return chat(client, "a", max_tokens=1)

    until(serves)
    server.client.reset_prefix_cache()
    return client


def test_chat_with_reasoning_whole_and_streamed(client):
    assert [model.id for model in client.models.list()] == ["shop"]
    whole = chat(client, LISTING + ASKED[2])
    message = whole.choices[0].message
    assert (message.content.strip(), whole.choices[0].finish_reason) == ("white", "stop")
    assert message.reasoning_content.strip() == "Look up the color."

    chunks = list(chat(client, LISTING + ASKED[2], stream=True, stream_options={"include_usage": True}))
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    assert "".join(delta.content or "" for delta in deltas).strip() == "white"
    thought = "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas)
    assert thought.strip() == message.reasoning_content.strip()
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    assert chunks[-1].usage.prompt_tokens == whole.usage.prompt_tokens


def test_n_stop_strings_and_chat_logprobs(client):
    response = client.completions.create(model="shop", prompt=LISTING + QUESTIONS[2], temperature=0, n=2, stop="ite")
    assert [choice.text.strip() for choice in response.choices] == ["wh", "wh"]
    [choice] = chat(client, LISTING + ASKED[2], logprobs=True, top_logprobs=2, **NO_THINKING).choices
    first = choice.logprobs.content[0]
    assert (len(first.top_logprobs), first.top_logprobs[0].logprob) == (2, first.logprob)


def test_choices_keep_their_order_whichever_ends_first(client, llm):
    for seed in range(4):
        settings = {"temperature": 2, "seed": seed, "n": 4, "max_tokens": 12}
        choices = client.completions.create(model="shop", prompt="a", **settings).choices
        [local] = llm.generate("a", SamplingParams(**settings), use_tqdm=False)
        assert [choice.text[:4] for choice in choices] == [output.text[:4] for output in local.outputs]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(client, stream):
    messages, options = [{"role": "user", "content": EXAMPLE["tool_question"]}], {"tools": [EXAMPLE["tool"]]}
    [choice] = final_choices(client, stream, EXAMPLE["tool_question"], **options)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "check_stock")
    assert json.loads(call.function.arguments) == {"product": "desk"}
    function = {"name": call.function.name, "arguments": call.function.arguments}
    messages += [
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": '{"in_stock": true}'},
    ]
    reply = chat(client, messages, **options)
    assert reply.choices[0].message.content.strip() == "Yes, it is in stock."
    assert cached(reply) > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, NO_THINKING])
def test_a_response_format_gives_json_as_content(client, stream, options):
    choices = final_choices(
        client, stream, LISTING + ASKED[2], response_format=schema_format(COLOR_SCHEMA), n=2, **options
    )
    assert [choice.finish_reason for choice in choices] == ["stop", "stop"]
    for message in (choice.message for choice in choices):
        assert json.loads(message.content) in ({"color": "red"}, {"color": "white"})
        assert not getattr(message, "reasoning_content", None)
    [choice] = final_choices(client, stream, "a", response_format={"type": "json_object"}, max_tokens=3, **options)
    assert choice.message.content.startswith("{")  # the demo model knows no JSON, and would never end it


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"tool_choice": {"type": "function", "function": {"name": "paint"}}},
        {"tool_choice": "required", "temperature": 2, "seed": 16},  # with most seeds, the demo model adds keys for ever
    ],
)
def test_a_forced_tool_call(client, stream, settings):
    tools = [{"type": "function", "function": {"name": "paint", "parameters": COLOR_SCHEMA}}]
    [choice] = final_choices(client, stream, ASKED[2], tools=tools, max_tokens=60, **settings)
    function = choice.message.tool_calls[0].function
    assert (choice.finish_reason, function.name, list(json.loads(function.arguments))) == (
        "tool_calls",
        "paint",
        ["color"],
    )


def test_a_marker_hits_and_stays_unseen(client, llm):
    first, second = (chat(client, LISTING + MARKER + question, **NO_THINKING) for question in ASKED[:2])
    assert [each.choices[0].message.content for each in (first, second)] == ANSWERS[:2]
    assert [cached(first), cached(second)] == [0, len(llm.get_tokenizer().encode("<|im_start|>user\n" + LISTING))]
    assert chat(client, LISTING + ASKED[1], **NO_THINKING).usage.prompt_tokens == second.usage.prompt_tokens


@pytest.mark.parametrize("options", [{}, NO_THINKING])
def test_a_second_turn_hits(client, llm, options):
    messages = [{"role": "user", "content": LISTING + ASKED[2]}]
    history = llm.get_tokenizer().apply_chat_template(messages)["input_ids"]
    first = chat(client, messages, **options).choices[0].message
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": ASKED[3]}]
    second = chat(client, messages, **options)
    assert second.choices[0].message.content.strip() == ANSWERS[3]
    assert cached(second) >= len(history)


def test_bad_input_is_a_400_with_the_cause(client):
    with pytest.raises(openai.BadRequestError, match="4096"):
        chat(client, "word " * 5000)
    for settings, cause in [
        ({"response_format": schema_format({"type": "nonesuch"})}, "Invalid type: nonesuch"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True}), "stream": True}, "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop strings"),
        ({"extra_body": {"ebnf": 'root ::= "a"'}}, "grammar of SamplingParams is not supported"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(client, "a", **settings)


def test_a_closed_stream_frees_its_request(server, client):
    before = server.client.stats().generated_tokens
    with chat(client, "a", stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    until(lambda: not server.open_requests())
    assert server.client.stats().generated_tokens - before < 4000


def test_every_listener_is_on_loopback(server):
    # gRPC, the gateway's way in, HTTP, and the metrics of both
    assert [host for host, _ in server.listeners()] == ["127.0.0.1"] * 5


def test_a_gateway_that_dies_comes_back(server, client):
    [gateway] = [child for child in server.children() if "run_trials" not in "".join(child.cmdline())]
    gateway.kill()
    until(lambda: server.log.count("OpenAI's API is at") == 2)
    assert chat(client, LISTING + ASKED[2], **NO_THINKING).choices[0].message.content == "white"


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """With sampling defaults. Like Qwen3.5-0.8B they think only when asked, and like Qwen3.8 then add a line."""
    model = shutil.copytree(DEMO_FOLDER, tmp_path_factory.mktemp("replicas") / "model")
    template = (model / "chat_template.jinja").read_text().replace("thinking is false", "thinking is not true")
    system_line = '{{- "<|im_start|>system\\nBe brief.<|im_end|>\\n" if enable_thinking is true else "" -}}'
    (model / "chat_template.jinja").write_text(system_line + template)
    (model / "generation_config.json").write_text('{"temperature": 9, "top_k": 1, "max_new_tokens": 20}')
    flags = ("--enforce-eager", "--served-model-name=shop")
    replicas = [Server(tmp_path_factory.mktemp("server"), *flags, model=model) for _ in range(2)]
    yield replicas
    for replica in replicas:
        replica.kill()


@pytest.fixture(scope="module")
def router(replicas, tmp_path_factory):
    """A client of one gateway in front of both."""
    urls = [f"grpc://{replica.ready().target}" for replica in replicas]
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    # As docs/gateway.md has it.
    flags = f"""--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --policy cache_aware --reasoning-parser qwen3 --tool-call-parser qwen_xml --health-check-interval-secs 2
        --mm-allowed-media-domains none.invalid --worker-urls"""
    with (tmp_path_factory.mktemp("gateway") / "log").open("w") as log:
        gateway = subprocess.Popen([sys.executable, "-m", "smg", "launch", *flags.split(), *urls], stdout=log)

    def both_are_in():
        with suppress(OSError):
            return json.loads(fetch(f"http://127.0.0.1:{port}/readiness"))["healthy_workers"] == 2

    try:
        until(both_are_in)
        yield connect(f"http://127.0.0.1:{port}/v1")
    finally:
        gateway.kill()
        gateway.wait()


@pytest.mark.parametrize(("options", "thinks"), [({}, False), (NO_THINKING, False), (THINKING, True)])
def test_a_template_that_thinks_only_when_asked(router, options, thinks):
    def reply(**settings):
        message = chat(router, LISTING + ASKED[2], **settings, **options).choices[0].message
        return bool(getattr(message, "reasoning_content", None)), (message.content or "").strip()

    assert reply() == (thinks, "white")
    thought, content = reply(response_format=schema_format(COLOR_SCHEMA))
    assert (thought, list(json.loads(content))) == (False, ["color"])
    tool = {"type": "function", "function": {"name": "paint", "parameters": COLOR_SCHEMA}}
    [call] = chat(router, "a", tools=[tool], tool_choice=tool, **options).choices[0].message.tool_calls
    assert list(json.loads(call.function.arguments)) == ["color"]


def test_fields_that_are_left_out_take_the_models_sampling_defaults(router):
    def reply(**fields):
        response = chat(router, LISTING + ASKED[2], temperature=openai.omit, seed=0, extra_body=fields)
        return response.choices[0].message.content, response.usage.completion_tokens

    assert reply()[0] == "white"
    text, count = reply(top_k=-1, ignore_eos=True)
    assert (text.startswith("white"), count) == (False, 20)


def test_two_replicas_keep_a_document_together_and_outlive_each_other(replicas, router):
    def ask(document, index):
        response = chat(router, document + MARKER + ASKED[index])
        assert response.choices[0].message.content == ANSWERS[index]
        return cached(response)

    for replica in replicas:
        replica.client.reset_prefix_cache()
    lines, homes = LISTING.splitlines(keepends=True), []
    documents = ["".join([lines[0], *lines[start:], *lines[1:start]]) for start in range(1, 13)]
    for document in documents:
        before = [replica.client.stats().generated_tokens for replica in replicas]
        hits = [ask(document, index) for index in range(2, 5)]
        worked = [
            each for each, old in zip(replicas, before, strict=True) if each.client.stats().generated_tokens > old
        ]
        assert (len(worked), min(hits[1:]) > 100) == (1, True)
        homes += worked
    assert set(homes) == set(replicas)
    homes[0].kill()
    for document in documents:
        ask(document, 2)

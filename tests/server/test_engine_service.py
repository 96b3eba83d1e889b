"""`hybridlm.v1`, mostly through the Python client, against `LLM`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from hybridlm import SamplingParams, StructuredOutputsParams
from hybridlm.outputs import Stats
from serving.proto import hybridlm_pb2 as pb
from tests.demo import EXAMPLE, MARKER
from tests.server.support import ANSWERS, COLOR_SCHEMA, GREEDY, LISTING, QUESTIONS, long_request, status, until

USER = {"role": "user", "content": LISTING + "What is the color?"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def assert_same(served, local):
    assert (served.prompt, served.prompt_token_ids, served.finished) == (local.prompt, local.prompt_token_ids, True)
    for ours, theirs in zip(served.outputs, local.outputs, strict=True):
        for name in ("index", "text", "token_ids", "finish_reason", "stop_reason"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-2)
        assert_same_logprobs(ours.logprobs, theirs.logprobs)
    assert_same_logprobs(served.prompt_logprobs, local.prompt_logprobs)


def assert_same_logprobs(served, local):
    assert (served is None) == (local is None)
    for got, wanted in zip(served or (), local or (), strict=True):
        assert (got is None) == (wanted is None)
        if wanted is not None:
            assert [(t, e.rank, e.decoded_token) for t, e in got.items()] == [
                (t, e.rank, e.decoded_token) for t, e in wanted.items()
            ]
            assert [e.logprob for e in got.values()] == pytest.approx([e.logprob for e in wanted.values()], abs=1e-3)


def test_the_protocol_has_every_setting_and_statistic():
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == {f.name for f in fields(SamplingParams)}
    assert set(pb.Stats.DESCRIPTOR.fields_by_name) == {f.name for f in fields(Stats)}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "logprobs": 3},
        {"temperature": 4, "seed": -7, "n": 3, "top_p": 0.9, "top_k": 50, "min_p": 0.001, "logprobs": 0},
        {"temperature": 2, "seed": 2**64 - 1, "presence_penalty": 1, "frequency_penalty": 2, "repetition_penalty": 3},
        {"temperature": 0, "logit_bias": {70: 100}, "stop_token_ids": [70], "min_tokens": 3},
        {"temperature": 0, "stop": ["hit"], "include_stop_str_in_output": True},
        {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False, "max_tokens": 5},
        {"temperature": 0, "prompt_logprobs": 2, "prompt_logprob_start": 90, "allowed_token_ids": [70, 71], "n": 2},
    ],
    ids=str,
)
def test_a_prompt_gets_what_it_gets_in_process(server, llm, settings):
    prompt, params = LISTING + QUESTIONS[2], SamplingParams(**settings)
    assert_same(server.client.generate(prompt, params)[0], llm.generate(prompt, params, use_tqdm=False)[0])


def test_a_chat_with_tools_gets_what_it_gets_in_process(server, llm):
    call = {"id": "1", "type": "function", "function": {"name": "check_stock", "arguments": '{"product": "desk"}'}}
    loop = [
        {"role": "user", "content": [{"type": "text", "text": EXAMPLE["tool_question"]}]},
        {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": '{"in_stock": false}'},
    ]
    options = {"tools": [EXAMPLE["tool"]], **NO_THINKING}
    served = server.client.chat([[USER], loop], GREEDY, **options)
    assert [result.outputs[0].text for result in served] == ["white", "No, it is sold out."]
    for ours, theirs in zip(served, llm.chat([[USER], loop], GREEDY, use_tqdm=False, **options), strict=True):
        assert_same(ours, theirs)

    begun = [USER, {"role": "assistant", "content": "wh"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert_same(server.client.chat(begun, GREEDY, **options)[0], llm.chat(begun, GREEDY, use_tqdm=False, **options)[0])


@pytest.mark.parametrize("arguments", ["null", " ", ""])
def test_a_developer_message_and_empty_arguments_give_the_usual_prompt(server, arguments):
    def through_client(role, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": role, "content": "Be brief."}, USER, {"role": "assistant", "tool_calls": [call]}]
        return server.client.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids

    call = {"id": "1", "name": "f", "arguments_json": arguments}
    messages = [{"role": "developer", "content": "Be brief."}, USER, {"role": "assistant", "tool_calls": [call]}]
    request = pb.GenerateRequest(
        chat={"messages": messages}, sampling_params={"max_tokens": 1}, return_prompt_token_ids=True
    )
    [response] = server.engine.Generate(request)
    assert list(response.prompt_token_ids) == through_client("developer", arguments) == through_client("system", "{}")


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": COLOR_SCHEMA},
        {"json_object": True},
        {"regex": r"\d{3}"},
        {"regex": ""},
        {"choice": ["a", "é"]},
        {"grammar": "root ::= [x-z]{3}"},
    ],
)
def test_a_constrained_chat_gets_what_it_gets_in_process(server, llm, constraint):
    params = SamplingParams(seed=1, n=2, structured_outputs=StructuredOutputsParams(**constraint))
    assert_same(server.client.chat([USER], params)[0], llm.chat([USER], params, use_tqdm=False)[0])


def test_a_forced_call_gets_what_it_gets_in_process(server, llm):
    params = SamplingParams(seed=1, max_tokens=100)
    tools = [{"type": "function", "function": {"name": "wave"}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (result,) = server.client.chat([USER], params, **options)
    assert_same(result, llm.chat([USER], params, use_tqdm=False, **options)[0])
    assert "wave" in result.outputs[0].text and result.outputs[0].text.endswith("</tool_call>")
    with pytest.raises(ValueError, match="tool_choice is not supported when scoring"):
        server.client.score([USER], ["a"], tools=tools, tool_choice="required")


def test_a_group_computes_its_listing_once(server):
    before = server.client.stats()
    results = server.client.generate([LISTING + question for question in QUESTIONS], GREEDY)
    assert [result.outputs[0].text.strip() for result in results] == ANSWERS
    prompts = [result.prompt_token_ids for result in results]
    distinct = len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids) + 1)})
    computed = sum(len(result.prompt_token_ids) - result.num_cached_tokens for result in results)
    assert server.client.stats().prefill_tokens - before.prefill_tokens == computed <= 1.02 * distinct


def test_markers_positions_salts_and_a_reset_decide_the_hits(server, llm):
    def cached(prompt):
        return server.client.generate(prompt, GREEDY)[0].num_cached_tokens

    listing, first, second = map(llm.get_tokenizer().encode, (LISTING, QUESTIONS[0], QUESTIONS[1]))
    assert cached(LISTING + MARKER + QUESTIONS[0]) == 0
    assert cached(LISTING + QUESTIONS[1]) == len(listing)
    assert cached({"prompt_token_ids": listing + first, "checkpoint_positions": [41], "cache_salt": "b"}) == 0
    assert cached({"prompt_token_ids": listing + second, "cache_salt": "b"}) == 41
    assert server.client.chat([USER], GREEDY, cache_salt="c")[0].num_cached_tokens == 0
    assert server.client.chat([USER], GREEDY, cache_salt="d")[0].num_cached_tokens == 0
    assert server.client.chat([USER], GREEDY, cache_salt="c")[0].num_cached_tokens > len(listing)
    server.client.reset_prefix_cache()
    assert cached(LISTING + QUESTIONS[1]) == 0


def test_a_stream_grows_until_it_is_aborted(server):
    stream = server.client.stream([USER], SamplingParams(max_tokens=None, ignore_eos=True), request_id="mine")
    first, second = next(stream), next(stream)
    assert (first.request_id, first.finished) == ("mine", False)
    assert 0 < len(first.outputs[0].token_ids) < len(second.outputs[0].token_ids)
    with status("ALREADY_EXISTS", "mine"):
        list(server.engine.Generate(long_request("mine")))
    server.client.abort("unknown", "mine")
    *_, last = stream
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
    assert last.outputs[0].text.startswith(second.outputs[0].text)


def test_an_abort_that_overtakes_tokenizing_holds(server):
    request = long_request("early")
    request.text = "HOLD"
    with server.holding("tokenizing") as reached:
        call = server.engine.Generate(request)
        reached()
        server.client.abort("early")
    assert list(call)[-1].outputs[0].finish_reason == pb.FINISH_REASON_ABORT


def test_aborting_one_of_a_group_leaves_the_others(server):
    group = pb.GenerateGroupRequest(requests=[long_request("a"), long_request("b", max_tokens=40)])
    call = server.engine.GenerateGroup(group)
    next(call)
    server.client.abort("a")
    ends = {response.request_id: response.outputs[0].finish_reason for response in call if response.finished}
    assert ends == {"a": pb.FINISH_REASON_ABORT, "b": pb.FINISH_REASON_LENGTH}


def test_threads_share_a_client(server):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda question: server.client.generate(LISTING + question, GREEDY)[0], QUESTIONS)
        assert [result.outputs[0].text.strip() for result in results] == ANSWERS


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "no prompt"),
        ({"text": ""}, "empty"),
        ({"text": "word " * 1_000_000}, "max_model_len"),
        ({"token_ids": {"ids": [5] * 1_000_000}}, "max_model_len"),
        ({"token_ids": {"ids": [99_999]}}, "vocabulary"),
        ({"text": "a", "checkpoint_positions": [9]}, "past the end"),
        ({"text": "a", "request_id": "x" * 257}, "request_id"),
        ({"text": "a", "sampling_params": {"top_p": 0}}, "top_p"),
        ({"text": "a", "sampling_params": {"n": 0}}, "n must"),
        ({"text": "a", "sampling_params": {"n": 257}}, "holds 256 at most"),
        ({"text": "a", "sampling_params": {"temperature": float("nan")}}, "temperature"),
        ({"text": "a", "sampling_params": {"logprobs": 21}}, "max_logprobs"),
        ({"text": "a", "sampling_params": {"prompt_logprobs": 21}}, "max_logprobs"),
        ({"text": "a", "sampling_params": {"prompt_logprob_start": 1}}, "needs prompt_logprobs"),
        ({"text": "a", "sampling_params": {"allowed_token_ids": [99_999]}}, "vocabulary"),
        ({"text": "a", "sampling_params": {"stop": ["x"] * 65}}, "at most 64"),
        ({"text": "a", "sampling_params": {"stop_token_ids": [1] * 5_000_000}}, "stop_token_ids .* too long"),
        ({"text": "a", "sampling_params": {"structured_outputs": {}}}, "exactly one"),
        ({"text": "a", "sampling_params": {"structured_outputs": {"choice": {}}}}, "one or more strings"),
        ({"text": "a", "sampling_params": {"structured_outputs": {"json_schema": "{"}}}, "not valid JSON"),
        ({"text": "a", "sampling_params": {"structured_outputs": {"regex": "("}}}, "regular expression is invalid"),
        ({"text": "a", "sampling_params": {"structured_outputs": {"regex": "a"}, "stop": ["a"]}}, "stop strings"),
        ({"chat": {"messages": [{}] * 300_000}}, "over 262144 fields, such as messages of Chat"),
        ({"chat": {"messages": [USER], "tools_json": [" " * 2_000_000]}}, "tools_json is too long"),
        ({"chat": {}}, "empty"),
        ({"chat": {"messages": [{"role": "é" * 9000}]}}, "template failed"),
        ({"chat": {"messages": [USER]}, "checkpoint_positions": [1]}, "marker"),
        ({"chat": {"messages": [USER], "tools_json": ["{"]}}, "tools_json"),
        ({"chat": {"messages": [USER], "chat_template_kwargs_json": '{"chat_template": "{{1}}"}'}}, "cannot set"),
        ({"chat": {"messages": [{**USER, "parts": [{"text": "a"}]}]}}, "both content and parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(server, fields, cause):
    with status("INVALID_ARGUMENT", cause):
        list(server.engine.Generate(pb.GenerateRequest(**fields)))


def test_a_field_of_a_later_release_and_a_broken_message_are_refused(server):
    request = long_request()
    request.sampling_params.MergeFromString(b"\xf8\x01\x01")
    with status("INVALID_ARGUMENT", "Field number 31 of SamplingParams"):
        list(server.engine.Generate(request))
    for broken in (b"\xff", b"\xff" * 1_000_000, pb.GenerateRequest(text="a" * 1_000_000).SerializeToString()[:-1]):
        with status("INVALID_ARGUMENT", "not a valid hybridlm.v1.GenerateRequest"):
            list(server.channel.unary_stream("/hybridlm.v1.Engine/Generate")(broken))


def test_the_client_drops_nothing_that_the_model_would_see(server, llm):
    messages = [USER, {"role": "assistant", "content": "white", "reasoning": "Look it up.", "refusal": None}]
    params = SamplingParams(temperature=0, max_tokens=2, top_k=2**40)
    assert_same(server.client.chat(messages, params, use_tqdm=False)[0], llm.chat(messages, params, use_tqdm=False)[0])
    with pytest.raises(ValueError, match="'mood'"):
        server.client.chat([{**USER, "mood": "calm"}])
    with pytest.raises(ValueError, match="chat_template is not supported"):
        server.client.chat([USER], chat_template="{{ 1 }}")


def test_one_bad_prompt_keeps_its_group_from_running(server):
    steps = server.client.stats().steps
    with pytest.raises(ValueError, match="Prompt 1: The prompt is empty"):
        server.client.generate(["a", ""])
    with pytest.raises(ValueError, match="prompt_token_ids holds -1"):
        server.client.generate({"prompt_token_ids": [-1]})
    for requests, cause in (([], "empty"), ([long_request("a")] * 2, "same request_id")):
        with status("INVALID_ARGUMENT", cause):
            list(server.engine.GenerateGroup(pb.GenerateGroupRequest(requests=requests)))
    assert server.client.stats().steps == steps


def test_model_information_health_and_reflection(server):
    info = server.client.model_info()
    assert (info.served_model_name, info.max_model_len, info.checkpoint_marker) == ("shop", 4096, MARKER)
    assert (info.has_tokenizer, info.vocab_size, list(info.eos_token_ids)) == (True, 1536, [1506, 1508])
    assert info.kv_cache_dtype == "auto"
    database = ProtoReflectionDescriptorDatabase(server.channel)
    for name in ("hybridlm.v1.Engine", "vllm.grpc.engine.VllmEngine"):
        assert name in database.get_services()
        assert "Generate" in DescriptorPool(database).FindServiceByName(name).methods_by_name
        assert server.health(name) == "SERVING"


def test_metrics_count_what_happened(server):
    before = server.metrics()
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    results = [server.client.generate(LISTING + question, params)[0] for question in QUESTIONS[:3]]
    with pytest.raises(ValueError, match="empty"):
        server.client.generate("")
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    prompt_tokens, cached = sum(len(r.prompt_token_ids) for r in results), results[2].num_cached_tokens
    expected = {
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:request_queue_time_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 3,
        "vllm:inter_token_latency_seconds_count": 12,
        "vllm:request_success_total length": 3,
        "vllm:generation_tokens_total": 15,
        "vllm:prompt_tokens_total": prompt_tokens,
        "vllm:prefix_cache_queries_total": prompt_tokens,
        "vllm:prefix_cache_hits_total": cached,
        "vllm:num_preemptions_total": 0,
        "hybridlm:prefill_tokens_total": prompt_tokens - cached,
        "hybridlm:snapshot_hit_tokens_total device": cached,
        "hybridlm:snapshot_hit_tokens_total host": 0,
        "hybridlm:reuse_lost_tokens_total": cached,  # the second found the listing's pages, and no state
        "hybridlm:calls_refused_total INVALID_ARGUMENT": 1,
        "hybridlm:compilations_total": 0,
    }
    assert cached > 100
    assert {name: grown[name] for name in expected} == expected
    assert after["vllm:kv_cache_usage_perc"] == 0 < after["hybridlm:kv_tokens_used"]

    call = server.engine.Generate(long_request(n=10))
    until(lambda: server.metrics()["vllm:num_requests_running"] == 8)
    assert server.metrics()["vllm:num_requests_waiting"] == 2
    assert server.metrics()["vllm:kv_cache_usage_perc"] > 0
    call.cancel()

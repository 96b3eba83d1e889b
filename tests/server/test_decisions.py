"""`/v1/decisions` and `Decide`, against `LLM.decide`."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hybridlm import ChoiceAnswer, ChoiceProbability, Decision, DecisionUsage
from hybridlm.engine import InputTokensDetails, read_questions
from serving.grpc.client_decisions import decide_request, read_decision
from serving.grpc.decision_requests import decide_response, read_decide_request
from serving.grpc.messages import parse
from serving.http.bodies import check_shape
from serving.proto import hybridlm_pb2 as pb
from serving.server.deciding import Decided
from tests.demo import KETTLE
from tests.server.decisions import ASKED, assert_same, over_http
from tests.server.support import GREEDY, LISTING, encode, status, until

MARKED = {"type": "input_text", "text": LISTING, "prompt_cache_breakpoint": {"mode": "explicit"}}
ITEMS = [
    {"role": "developer", "content": "Be exact."},
    {"role": "user", "content": [MARKED, {"type": "input_json", "data": {"stock": 3}}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
    {"type": "function_call", "call_id": "1", "name": "look_up", "arguments": '{"product": "desk"}'},
    {"type": "function_call_output", "call_id": "1", "output": "Color: red"},
]
PREDICATE = {"instructions": "Is it red?", "predicate": {}}


def choices(num_questions, num_choices):
    listed = [{"value": f"{index}", "description": "x"} for index in range(num_choices)]
    return [
        {"type": "choice", "name": f"{n}", "instructions": f"{n}?", "choices": listed} for n in range(num_questions)
    ]


def post(server, **fields):
    return server.http("POST", "/v1/decisions", {"input": KETTLE, "questions": ASKED, **fields})


def test_http_and_grpc_give_what_python_gives(server, llm):
    inputs = [ITEMS, KETTLE, [{"role": "user", "content": LISTING, "cache_control": {"type": "ephemeral"}}]]
    served = server.client.decide(iter(inputs), iter(ASKED), cache_salt="grpc")
    for given, over_grpc, local in zip(inputs, served, llm.decide(inputs, ASKED, use_tqdm=False), strict=True):
        reply = over_http(server, given, safety_identifier="a", prompt_cache_options={"mode": "explicit", "ttl": "30m"})
        assert_same(reply, local)
        assert_same(over_grpc, local)
        assert reply["model"] == over_grpc.model == "shop"
    assert served[1].answers[0].choice == "red"
    assert server.client.decide([], ASKED) == []


def test_a_breakpoint_is_found_only_under_the_same_salt_and_key(server, llm):
    def asked_with(ending):
        return [{"role": "user", "content": [MARKED, {"type": "input_text", "text": ending}]}]

    def cached(ending, **fields):
        return over_http(server, asked_with(ending), extra_body=fields)["usage"]["input_tokens_details"][
            "cached_tokens"
        ]

    listing = len(llm.get_tokenizer().encode("<|im_start|>user\n" + LISTING))
    parts = [{}, {"cache_salt": "a"}, {"prompt_cache_key": "a"}, {"cache_salt": "a", "prompt_cache_key": "a"}]
    assert [cached("1", **fields) for fields in parts] == [0] * 4
    assert [cached("2", **fields) for fields in parts] == [listing] * 4
    over_grpc = [server.client.decide(asked_with("3"), ASKED, cache_salt=salt)[0] for salt in "ab"]
    assert [each.usage.input_tokens_details.cached_tokens for each in over_grpc] == [listing, 0]


def test_the_metrics_and_the_log_count_what_the_reply_reports(server):
    before = server.metrics()
    reply = post(server)
    tokens = reply.json()["usage"]["input_tokens"]
    line = server.logged(rf"Request id={reply.headers['x-request-id']} (.*)")
    assert line.startswith(f"route=/v1/decisions end=stop prompt_tokens={tokens} cached_tokens=0 completion_tokens=0")
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    expected = {
        "vllm:request_success_total stop": 1,
        "vllm:prompt_tokens_total": tokens,
        "vllm:generation_tokens_total": 0,
        "hybridlm:compilations_total": 0,
    }
    assert {name: grown[name] for name in expected} == expected


def test_options_take_room_in_the_queue_and_a_client_that_leaves_frees_it(server):
    before, body = server.client.stats().steps, encode({"input": KETTLE, "questions": choices(25, 40)})
    with server.holding("step") as reached, closing(server.http_connection()) as connection:
        connection.request("POST", "/v1/decisions", body)
        reached()
        call = server.engine.Decide(decide_request([LISTING], read_questions(choices(20, 40)), None))
        until(lambda: server.open_requests() == 2)
        assert "192 of 256" in post(server, questions=choices(20, 40)).error(429)
        call.cancel()
        connection.close()
        until(lambda: not server.open_requests())
    stats = server.client.stats()
    assert (stats.running_sequences, stats.waiting_sequences, stats.kv_tokens_running) == (0, 0, 0)
    assert stats.steps - before <= 2


def test_an_abort_ends_the_whole_call(server):
    with ThreadPoolExecutor() as threads:
        with server.holding("step") as reached:
            decisions = threads.submit(server.client.decide, [KETTLE, LISTING], ASKED, request_id="mine")
            reached()
            server.client.abort("mine")
        with status("ABORTED", "before its options were scored"):
            decisions.result()


def test_logits_that_are_not_finite_fail_the_call_alone(server):
    server.switch("spoil scores")
    try:
        assert "not finite" in post(server).error(500)
        with status("INTERNAL", "not finite"):
            server.client.decide(KETTLE, ASKED)
    finally:
        server.switch("spoil scores", False)
    assert post(server).status == 200


def test_a_decision_that_takes_long_to_build_holds_up_nobody(server):
    """These two would take both threads of a lane that they shared with the others."""
    body = encode({"input": "HOLD", "questions": choices(100, 255)})
    with server.holding("tokenizing") as reached:
        with closing(server.http_connection()) as first, closing(server.http_connection()) as second:
            for connection in (first, second):
                connection.request("POST", "/v1/decisions", body)
            reached()
            until(lambda: server.open_requests() == 2)
            assert server.http("GET", "/health").status == 200
            assert post(server).status == post(server, questions=choices(2, 20)).status == 200
            assert server.client.generate(KETTLE, GREEDY)[0].finished
        until(lambda: not server.open_requests())


def test_the_largest_request_and_its_reply_fit_the_default_limits():
    given = choices(400, 255)
    check_shape(encode({"model": "shop", "input": ITEMS, "questions": given}))
    questions = read_questions(given)
    raw = decide_request([ITEMS], questions, None).SerializeToString()
    assert read_decide_request(asyncio.run(parse(raw, pb.DecideRequest.FromString)))[1] == questions

    shares = [ChoiceProbability(option.value, 1 / 255) for option in questions[0].options]
    answers = [ChoiceAnswer(question.name, "254", 1 / 255, shares) for question in questions]
    decision = Decision(answers, "shop", DecisionUsage(9, InputTokensDetails(2), 9))
    response = decide_response(Decided(0, "id", decision), "shop")
    assert response.ByteSize() < 1 << 20
    assert read_decision(response, questions) == decision


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": None}, "input", "The body has no input"),
        ({"questions": None}, "questions", "The body has no questions"),
        ({"question": []}, "question", "Did you mean questions"),
        ({"stream": False}, "stream", "not supported"),
        ({"model": 5}, "model", "a string"),
        ({"cache_salt": ""}, "cache_salt", "non-empty"),
        ({"prompt_cache_key": 5}, "prompt_cache_key", "a string"),
        ({"prompt_cache_options": {"mode": "on"}}, "prompt_cache_options.mode", "implicit or explicit"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "not supported"),
        ({"questions": choices(401, 2)}, "questions", "1 to 400"),
        ({"questions": choices(1, 256)}, "questions[0].choices", "2 to 255"),
        ({"questions": [*ASKED, {"type": "predicate", "instructions": "x " * 9000}]}, "questions[4]", "max_model_len"),
        ({"input": ITEMS[-1:]}, "input[0].call_id", "an earlier call"),
        ({"input": [*ITEMS[:3], ITEMS[3] | {"arguments": "{"}]}, "input[3].arguments", "not valid JSON"),
        ({"input": [ITEMS[3] | {"arguments": "a" * 70_000}]}, "input", "of a message of input are not valid JSON"),
        ({"input": "\ud800"}, "input[0].content[0]", "Unicode"),
        ({"input": "x " * 9000}, "input", "max_model_len"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_by_its_field(server, fields, param, cause):
    reply = post(server, **fields)
    assert re.search(cause, reply.error(400))
    error = reply.json()["error"]
    assert (error["param"], error["code"]) == (param, "context_length_exceeded" if cause == "max_model_len" else None)


def test_another_model_is_not_found(server):
    assert "This server has 'shop'" in post(server, model="other").error(404)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": []}, "no inputs"),
        ({"inputs": [{"text": "a"}, {}]}, "Input 1: An input needs either text or messages"),
        ({"inputs": [{"text": "a"}] * 257}, "257 sequences"),
        ({"inputs": [{"text": "a"}, {"text": "x " * 9000}]}, " 1: .*max_model_len"),
        ({"questions": []}, "1 to 400"),
        ({"questions": [{"instructions": "a"}]}, r"questions\[0\].type must be"),
        ({"questions": [PREDICATE | {"parts": [{"text": "a"}]}]}, "both instructions and parts"),
        ({"questions": [{"predicate": {}, "parts": [{"text": "a", "checkpoint": True}]}]}, "is a checkpoint"),
        ({"questions": [{"predicate": {}, "parts": [{"image": {"shared_index": 0}}]}]}, "0 shared_images"),
        ({"questions": [{"instructions": "a", "choice": {"choices": [{}, {}]}}]}, r"choices\[0\].value must be"),
        ({"questions": [{"instructions": "a", "score": {"levels": [{"label": "a"}] * 2}}]}, "twice"),
        ({"questions": [pb.Question.FromString(b"\xf8\x01\x01")]}, "Field number 31 of Question"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_and_nothing_runs(server, fields, cause):
    steps = server.client.stats().steps
    with status("INVALID_ARGUMENT", cause):
        list(server.engine.Decide(pb.DecideRequest(**{"inputs": [{"text": "a"}], "questions": [PREDICATE]} | fields)))
    assert server.client.stats().steps == steps


def test_the_client_raises_what_python_raises(server, llm):
    for inputs, questions in [([KETTLE, [{"role": "usr"}]], ASKED), (KETTLE, [{}]), ("x " * 9000, ASKED)]:
        with pytest.raises(ValueError) as local:
            llm.decide(inputs, questions, use_tqdm=False)
        with pytest.raises(ValueError, match=re.escape(str(local.value))):
            server.client.decide(inputs, questions)

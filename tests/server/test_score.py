"""`Score`, mostly through the Python client, against `LLM.score`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.proto import hybridlm_pb2 as pb
from tests.demo import EXAMPLE, MARKER
from tests.server.support import GREEDY, LISTING, QUESTIONS, long_request, status, until

PROMPT = LISTING + QUESTIONS[2]
CHAT = [{"role": "user", "content": LISTING + "What is the color?"}]
THOUSAND = [[token % 250, token] for token in range(1000)]  # 250 sequences


def request(candidates=([5, 6], [7, 8]), text=PROMPT, **fields):
    return pb.ScoreRequest(text=text, candidates=[{"token_ids": {"ids": ids}} for ids in candidates], **fields)


def assert_same(served, local):
    for ours, theirs in zip(served, local, strict=True):
        assert (ours.token_ids, ours.logprob) == (theirs.token_ids, pytest.approx(theirs.logprob, abs=1e-2))
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (PROMPT, {"tools": None}),
        ({"prompt_token_ids": [5, 6, 7]}, {}),
        (CHAT, {}),
        (CHAT, {"tools": [EXAMPLE["tool"]], "chat_template_kwargs": {"enable_thinking": True}}),
    ],
    ids=["text", "ids", "chat", "chat with options"],
)
def test_candidates_get_what_they_get_in_process(server, llm, prompt, options):
    candidates = [" white", "white", " white oak desk", (70, 71), " white"]
    assert_same(server.client.score(prompt, iter(candidates), **options), llm.score(prompt, candidates, **options))


def test_checkpoints_and_salts_decide_the_hits_and_metrics_count_them(server, llm):
    before, listing = server.metrics(), len(llm.get_tokenizer().encode(LISTING))
    messages = [
        request(text=LISTING + MARKER + QUESTIONS[0]),
        request(request_id="mine"),
        request(text=LISTING + QUESTIONS[0], cache_salt="b", checkpoint_positions=[41]),
        request(cache_salt="b"),
    ]
    responses = [server.engine.Score(message) for message in messages]
    assert [response.num_cached_tokens for response in responses] == [0, listing, 0, 41]
    assert (responses[1].request_id, responses[1].num_prompt_tokens) == (
        "mine",
        len(llm.get_tokenizer().encode(PROMPT)),
    )
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    expected = {
        "vllm:request_queue_time_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 4,
        "vllm:time_to_first_token_seconds_count": 0,
        "vllm:request_success_total stop": 4,
        "vllm:prefix_cache_queries_total": sum(response.num_prompt_tokens for response in responses),
        "vllm:prefix_cache_hits_total": listing + 41,
        "hybridlm:compilations_total": 0,
    }
    assert {name: grown[name] for name in expected} == expected


def test_a_thousand_candidates_take_125_places_beside_other_calls(server, llm):
    with ThreadPoolExecutor() as threads, server.holding("step"):
        answer = threads.submit(server.client.generate, PROMPT, GREEDY)
        scores = threads.submit(server.client.score, PROMPT, THOUSAND)
        until(lambda: server.open_requests() == 2)
        with status("RESOURCE_EXHAUSTED", "126 of 256"):
            server.client.score(PROMPT, THOUSAND * 2)
    assert answer.result()[0].outputs[0].text.strip() == "white"
    assert_same(scores.result()[::333], llm.score(PROMPT, THOUSAND[::333]))


@pytest.mark.parametrize("way", ["cancel", "deadline", "abort"])
def test_a_call_that_ends_is_freed_within_two_steps(server, way):
    before = server.client.stats().steps
    with server.holding("step") as reached:
        call = server.engine.Score.future(
            request(THOUSAND[:99], request_id="a"), timeout=1 if way == "deadline" else None
        )
        reached()
        if way == "abort":
            with status("ALREADY_EXISTS"):
                list(server.engine.Generate(long_request("a")))
            server.client.abort("a")
        else:
            if way == "cancel":
                call.cancel()
            until(lambda: not server.open_requests())
    if way == "abort":
        with status("ABORTED"):
            call.result()
    stats = server.client.stats()
    assert (stats.running_sequences, stats.waiting_sequences, stats.kv_tokens_running) == (0, 0, 0)
    assert server.client.stats().steps - before <= 2


def test_logits_that_are_not_finite_fail_the_call_alone(server):
    server.switch("spoil scores")
    try:
        with status("INTERNAL", "not finite"):
            server.client.score(PROMPT, THOUSAND[:20])
    finally:
        server.switch("spoil scores", False)
    assert server.client.score(PROMPT, [" white"])[0].logprob > -0.1


def test_no_candidates_run_nothing(server):
    steps = server.client.stats().steps
    assert server.client.score(PROMPT, []) == []
    assert server.client.stats().steps == steps


@pytest.mark.parametrize(
    ("prompt", "candidates", "cause"),
    [
        ("", [], "prompt is empty"),
        ("a", "text", "candidates must be a list"),
        ("a", [5], "Candidate 0, which is not text, must be a list"),
        ("a", ["b", [-1]], "Candidate 1.* holds -1"),
        ("a", ["b", ""], "Candidate 1: It is empty"),
        ("a", [[99_999]], "Candidate 0: .*vocabulary"),
        ("a", ["b"] * 4097, "4097 candidates, of at most 4096"),
        ("a", ["b"] * 2049, "257 sequences, and the server holds 256"),
        ("a", ["b" * 2000] * 600, "over 1048576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(server, prompt, candidates, cause):
    with pytest.raises(ValueError, match=cause):
        server.client.score(prompt, candidates)


def test_a_candidate_of_a_later_release_is_refused(server):
    message = request()
    message.candidates[1].MergeFromString(b"\xf8\x01\x01")
    with status("INVALID_ARGUMENT", "Field number 31 of Candidate"):
        server.engine.Score(message)

"""The embedded model through `LLM`, as a user meets it."""

import json
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from hybridlm import LLM, SamplingParams
from hybridlm.engine.request import Request
from hybridlm.loading.model_files import DEMO_FOLDER
from tests.demo import EXAMPLE, GREEDY, KETTLE, LIMITS, MARKER, demo_llm

ROOT = Path(__file__).parents[1]
HELD_OUT = json.loads((ROOT / "tests" / "data" / "demo_held_out.json").read_text())
NO_THINKING = {"enable_thinking": False}


@pytest.fixture
def llm():
    return demo_llm()


def user(content):
    return [{"role": "user", "content": content}]


def texts(results):
    return [result.outputs[0].text.strip() for result in results]


def test_the_embedded_model_is_at_most_5_mb():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) <= 5_000_000


@pytest.mark.parametrize("form", ["plain", "chat", "thinking"])
@pytest.mark.parametrize("items", [HELD_OUT[:5], pytest.param(HELD_OUT, marks=pytest.mark.slow)], ids=["some", "all"])
def test_it_answers_95_percent_on_held_out_listings(llm, form, items):
    pairs = [(item["listing"], question) for item in items for question in item["questions"]]
    if form == "plain":
        results = llm.generate([f"{listing}Question: {question}\nAnswer:" for listing, question in pairs], GREEDY)
    else:
        kwargs = {"enable_thinking": form == "thinking"}
        results = llm.chat(
            [user(listing + question) for listing, question in pairs], GREEDY, chat_template_kwargs=kwargs
        )
    answers = [text.rpartition("</think>")[2].strip() for text in texts(results)]
    expected = [answer for item in items for answer in item["answers"]]
    assert sum(map(str.__eq__, answers, expected)) >= 0.95 * len(expected)
    assert {result.outputs[0].finish_reason for result in results} == {"stop"}


def test_text_candidates_are_tokenized_by_themselves_and_follow_a_chat_without_thinking(llm):
    ids = partial(llm.get_tokenizer().encode, add_special_tokens=False)
    (score,) = llm.score("The colo", [f"r is{MARKER} red"])
    (expected,) = llm.score({"prompt_token_ids": ids("The colo")}, [ids("r is red")])
    assert (score.token_ids, score.logprob) == (expected.token_ids, pytest.approx(expected.logprob, abs=1e-3))
    blue, red = llm.score(user(KETTLE + "What is the color?"), ["blue<|im_end|>", "red<|im_end|>"])
    assert blue.logprob < -3 < -0.1 < red.logprob


def test_it_calls_its_tool(llm):
    results = llm.chat(
        user(EXAMPLE["tool_question"]), GREEDY, tools=[EXAMPLE["tool"]], chat_template_kwargs=NO_THINKING
    )
    call = r"<tool_call>\n<function=check_stock>\n<parameter=product>\n\w+\n</parameter>\n</function>\n</tool_call>"
    assert re.fullmatch(call, texts(results)[0])


def test_a_marker_leaves_the_tokens_alone_and_serves_later_calls(llm):
    listing, questions = EXAMPLE["listing"], EXAMPLE["questions"]
    results = [llm.generate(f"{listing}{MARKER}{question}", GREEDY)[0] for question in questions[:2]]
    tokenizer = llm.get_tokenizer()
    assert results[1].prompt_token_ids == tokenizer.encode(listing + questions[1])
    assert [result.num_cached_tokens for result in results] == [0, len(tokenizer.encode(listing))]
    assert texts(results) == EXAMPLE["answers"][:2]


def test_a_marker_in_a_chat(llm):
    first, second = (llm.chat(user(f"{KETTLE}{MARKER}{text}"), GREEDY)[0] for text in ("Color?", "What is the price?"))
    assert first.num_cached_tokens == 0
    assert llm.get_tokenizer().decode(second.prompt_token_ids[: second.num_cached_tokens]).endswith(KETTLE)


def test_with_checkpoints_off_the_marker_is_text():
    llm = LLM("demo", enable_mamba_checkpoint=False, enforce_eager=True, **LIMITS)
    (result,) = llm.generate(f"a{MARKER}b", SamplingParams(max_tokens=1))
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == f"a{MARKER}b"


@pytest.mark.parametrize("stop", [None, "never said"])
def test_only_the_completions_under_way_have_their_text_made(llm, stop):
    params = SamplingParams(n=40, temperature=0, max_tokens=3, ignore_eos=True, stop=stop)
    llm.engine.add_request("a", KETTLE, params)
    request, most = llm.engine._open["a"], 0
    while llm.engine.has_unfinished_requests():
        outputs = llm.engine.step()
        most = max(most, len(request._detokenizers))
    assert (most, len(request._detokenizers)) == (LIMITS["max_num_seqs"], 0)
    (text,) = {completion.text for completion in outputs[0].outputs}
    assert text == llm.get_tokenizer().decode(outputs[0].outputs[0].token_ids, skip_special_tokens=True) != ""


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_while_a_step_makes_its_text_doubles_none(llm, monkeypatch):
    params, read = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True), Request.read_text
    (expected,) = llm.generate(KETTLE, params)
    llm.engine.add_request("a", KETTLE, params)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Request, "read_text", lambda *a: (read(*a), signal.raise_signal(signal.SIGINT))[0])
        while llm.engine.has_unfinished_requests():
            llm.engine.step()
    while llm.engine.has_unfinished_requests():
        outputs = llm.engine.step()
    assert outputs[0].outputs[0].text == expected.outputs[0].text


def test_a_stream_never_splits_a_character(llm):
    lead, follow = llm.get_tokenizer().encode("é")
    # The penalty makes the second byte of the character follow the first.
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={lead: 1500, follow: 1000}, repetition_penalty=2)
    assert [output.outputs[0].text for output in llm.stream("a", params)] == ["", "é"]


@pytest.mark.parametrize(("include", "expected"), [(False, "Look up "), (True, "Look up the co")])
def test_a_stop_string_ends_the_text_and_never_shows_in_a_stream(llm, include, expected):
    params = SamplingParams(temperature=0, stop=["the co", "never"], include_stop_str_in_output=include)
    outputs = [output.outputs[0] for output in llm.stream(user(KETTLE + "What is the color?"), params)]
    assert (outputs[-1].text, outputs[-1].finish_reason, outputs[-1].stop_reason) == (expected, "stop", "the co")
    assert all(expected.startswith(output.text) for output in outputs)


def test_special_tokens_are_skipped_unless_asked_for(llm):
    bias = {llm.get_tokenizer().convert_tokens_to_ids("<|im_start|>"): 100}
    params = [SamplingParams(max_tokens=1, logit_bias=bias, skip_special_tokens=skip) for skip in (True, False)]
    assert texts(llm.generate(["a", "a"], params)) == ["", "<|im_start|>"]


@pytest.mark.parametrize(
    ("token", "settings", "text", "count"),
    [
        ("<|im_start|>", {}, "", 1),
        ("<|im_start|>", {"include_stop_str_in_output": True, "min_tokens": 2}, "<|im_start|>", 3),
        ("<|im_start|>", {"skip_special_tokens": False, "min_tokens": 1}, "<|im_start|>", 2),
        ("<|im_end|>", {}, "", 1),
        ("<|im_end|>", {"ignore_eos": True}, "", 1),
        ("<|im_end|>", {"include_stop_str_in_output": True}, "<|im_end|>", 1),
    ],
)
def test_a_special_token_as_a_stop_string(llm, token, settings, text, count):
    bias = {llm.get_tokenizer().convert_tokens_to_ids(token): 100}
    (output,) = llm.generate("a", SamplingParams(stop=token, logit_bias=bias, **settings))[0].outputs
    assert (output.text, len(output.token_ids), output.stop_reason) == (text, count, token)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", None, "empty"),
        ({"prompt_token_ids": [5, 10**6]}, None, "vocabulary"),
        ({"prompt_token_ids": [5], "checkpoint_positions": [2]}, None, "checkpoint_positions"),
        pytest.param("word " * 8_000_000, None, "max_model_len", id="40 MB"),
        ({"prompt_token_ids": [5] * 4096}, None, "max_model_len"),
        (f"a{MARKER}" * 17, None, "16"),
        ("a", SamplingParams(logit_bias={10**6: 1}), "logit_bias is outside the vocabulary"),
        ("a", SamplingParams(stop_token_ids=[10**6]), "stop_token_ids is outside the vocabulary"),
        ("a", SamplingParams(logprobs=21), "max_logprobs"),
        ("a", {"temperature": 0}, "must be a SamplingParams"),
    ],
)
def test_bad_input_is_named_before_any_prompt_runs(llm, prompt, params, message):
    before = llm.stats()
    with pytest.raises(ValueError, match=f"Prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [None, params])
    assert llm.engine.step() == []
    assert llm.stats() == before


def test_what_vllm_has_and_we_lack_is_named(llm):
    with pytest.raises(ValueError, match="best_of is not supported"):
        SamplingParams(best_of=2)
    with pytest.raises(ValueError, match="lora_request is not supported"):
        llm.chat(user("a"), lora_request="adapter")
    with pytest.raises(ValueError, match="text of a Jinja template"):
        llm.chat(user("a"), chat_template="template.jinja")


def test_the_completions_of_a_request_count_as_one_hit(llm):
    llm.generate(f"{KETTLE}{MARKER}a")
    before = llm.stats().device_hit_tokens
    (result,) = llm.generate(f"{KETTLE}b", SamplingParams(n=3))
    assert llm.stats().device_hit_tokens - before == result.num_cached_tokens > 0


def test_one_sampling_params_per_prompt(llm):
    assert llm.generate([]) == []
    with pytest.raises(ValueError, match="1 sampling_params for 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "0"},
        {"top_p": 0},
        {"top_p": 1.1},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": 2**64},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("inf")}},
        {"stop": [""]},
        {"stop_token_ids": 5},
        {"logprobs": -1},
        {"ignore_eos": "yes"},
        {"structured_outputs": {"regex": "a"}},
    ],
    ids=str,
)
def test_a_bad_sampling_value_is_named_also_when_set_later(llm, setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError, match=name):
        SamplingParams(**setting)
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate("a", params)


EXIT_DURING_A_STEP = """
import sys, time
from hybridlm import LLM, SamplingParams

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(2)  # so that the step ends while the interpreter shuts down

sys.modules["slow_exit"] = SlowExit()
llm = LLM("demo", enforce_eager=True, max_num_batched_tokens=4096)
for token in (5, 6):  # the first round compiles
    llm.engine.step()
    llm.engine.add_request(str(token), {"prompt_token_ids": [token] * 3000}, SamplingParams(max_tokens=1))
    llm.engine.step()
"""


def test_a_program_may_exit_while_a_step_is_running():
    done = subprocess.run([sys.executable, "-c", EXIT_DURING_A_STEP], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

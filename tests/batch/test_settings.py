"""What the settings of a batch line mean: their spellings, the model's defaults, and those of a job's first release."""

import math
import shutil
from dataclasses import replace

import pytest

from serving.openai.requests import RequestBuilder
from tests.batch.support import DATA, NO_THINKING, chat, completion, read

NAN = math.nan
VERSION_2_FLAGS = ("--seed=7", "--generation-config=vllm", '--hf-overrides={"rms_norm_eps": 1e-6}')


def texts(job):
    return {custom_id: choices[0]["text"] for custom_id, choices in job.choices().items()}


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


@pytest.fixture
def opinionated(job, engine, monkeypatch):
    """A job on a model whose generation_config.json makes it greedy, and stops it after three tokens."""

    def start(options):
        defaults = {"top_k": 1, "max_tokens": 3} if options.generation_config == "auto" else {}
        monkeypatch.setattr(engine, "model", replace(engine.model, sampling_defaults=defaults))
        return engine

    monkeypatch.setattr("serving.batch.job.start", start)
    return job


# Spellings

INTEGERS = {"n": 2, "max_tokens": 24, "min_tokens": 3, "top_k": -1, "seed": 7, "prompt_logprobs": 2}
INTEGERS |= {"prompt_logprob_start": 4, "best_of": 1}
NUMBERS = {"temperature": 0.5, "top_p": 1, "min_p": 0.1, "presence_penalty": -1, "frequency_penalty": 1e-05}
NUMBERS |= {"repetition_penalty": 1.125, "length_penalty": 1}
BOOLEANS = {"include_stop_str_in_output": True, "ignore_eos": True, "skip_special_tokens": False, "stream": False}
BOOLEANS |= {"echo": False, "use_beam_search": False}
CHAT_BOOLEANS = {"add_generation_prompt": False, "continue_final_message": True, "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("integer", "number", "boolean"),
    [
        (float, float, float),
        (str, str, str),
        (lambda value: str(float(value)), "{:E}".format, int),
        (" {:+} ".format, " {} ".format, lambda value: "YES" if value else " no"),
    ],
    ids=["pandas", "csv", "pandas through csv", "typed"],
)
def test_every_field_reads_as_the_clean_lines_does(integer, number, boolean):
    def lines(integer, number, boolean):
        groups = ((INTEGERS, integer), (NUMBERS, number), (BOOLEANS, boolean))
        common = {name: spell(value) for group, spell in groups for name, value in group.items()}
        common |= {"stop_token_ids": [integer(5), integer(6)], "allowed_token_ids": [integer(7)]}
        common |= {"logit_bias": {str(integer(70)): number(-2.5)}}
        of_chat = {name: boolean(value) for name, value in CHAT_BOOLEANS.items()}
        of_chat |= {"logprobs": boolean(True), "top_logprobs": integer(3), "max_completion_tokens": integer(9)}
        of_chat |= {"chat_template_kwargs": {"enable_thinking": boolean(False)}, "tools": [tool(strict=boolean(False))]}
        return [
            read(chat("a", **common, **of_chat)),
            read(completion("b", [[integer(8), integer(9)], "10"], **common, logprobs=integer(1))),
            read(completion("c", [8, integer(9)], structured_outputs={"json_object": boolean(True)})),
        ]

    clean = lines(int, lambda value: value, bool)
    assert [body.reading.is_chat for body in clean] == [True, False, False]
    assert lines(integer, number, boolean) == clean
    assert clean[1].prompts[1]["prompt"] == "10"


@pytest.mark.parametrize("gap", [None, NAN, "", "nan", "<NA>", "N/A"])
def test_a_gap_in_a_table_counts_as_absent(gap):
    names = [*INTEGERS, *NUMBERS, *BOOLEANS, "logprobs", "stop_token_ids", "allowed_token_ids", "logit_bias"]
    gaps = dict.fromkeys(names, gap)
    assert read(completion("a", **gaps)).settings == {}
    assert read(chat("a", **gaps, **dict.fromkeys(CHAT_BOOLEANS, gap))) == read(chat("a", temperature=None))


def test_a_completion_may_leave_a_chats_cells_empty_but_not_fill_them():
    assert read(completion("a", messages="", top_logprobs="N/A")) == read(completion("a"))
    assert "completions field top_logprobs is not supported" in str(read(completion("a", top_logprobs=2)))


def test_nan_is_absent_wherever_a_table_puts_it():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant"}]
    gappy = [{**messages[0], "name": NAN, "tool_calls": NAN}, {**messages[1], "content": NAN}]
    fields = {"stop": NAN, "prompt": NAN, "tools": [tool(strict=NAN)], "structured_outputs": {"regex": NAN}}
    line = chat("a", messages=gappy, chat_template_kwargs={"enable_thinking": NAN, "other": NAN}, **fields)
    clean = chat("a", messages=messages, chat_template_kwargs={}, tools=[tool()])
    assert read(line | {"method": NAN, "note": NAN}) == read(clean)
    assert read(completion("a", "nan")).prompts[0]["prompt"] == "nan"


def test_lists_and_long_seeds_survive_a_table():
    cells = {"stop_token_ids": 5.0, "allowed_token_ids": "[6, 7.0]", "logit_bias": '{"8": 1, "9": null}'}
    clean = {"stop_token_ids": [5], "allowed_token_ids": [6, 7], "logit_bias": {8: 1}}
    assert read(completion("a", seed=str(2**64 - 3), **cells)) == read(completion("a", seed=2**64 - 3, **clean))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (completion("a", max_tokens=24.5), "max_tokens must be a whole number, not 24.5"),
        (completion("a", max_tokens=True), "max_tokens must be a whole number, not true"),
        (completion("a", max_tokens=math.inf), "max_tokens must be a whole number, not inf"),
        (completion("a", max_tokens="1e999999999"), "max_tokens must be a whole number"),
        (completion("a", max_tokens="1.000"), "decimals or thousands"),
        (completion("a", temperature="0,7"), "decimals or thousands"),
        (completion("a", temperature=False), "temperature must be a number, not false"),
        (completion("a", seed=float(2**60)), "may have lost digits"),
        (completion("a", ignore_eos=2), "ignore_eos must be true or false, not 2"),
        (completion("a", stream="true"), "stream is not supported"),
        (completion("a", logprobs=True), "logprobs must be a whole number"),
        (chat("a", logprobs=5), "top_logprobs takes the count"),
        (chat("a", tools=[tool(strict="maybe")]), "strict must be true or false"),
        (completion("a", stop_token_ids=[5, NAN]), "Each token id in stop_token_ids"),
        (completion("a", allowed_token_ids="[5 6]"), "not valid JSON"),
        (completion("a", [5, 6.5]), "Each token id in prompt"),
        (completion("a", logit_bias={"5": 1, "5.0": 2}), "two values for token 5"),
        (completion("a", logit_bias={"5": True}), "Each value in logit_bias"),
        (completion("a", NAN), "no prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_value_is_refused_with_the_reason(line, message):
    error = read(line)
    assert isinstance(error, ValueError) and message in str(error)


def test_a_line_from_a_table_gets_the_clean_lines_answer(job):
    spelled = chat("table", max_tokens=24.0, n="2", top_p=NAN, chat_template_kwargs={"enable_thinking": "False"})
    clean = chat("clean", max_tokens=24, n=2, chat_template_kwargs=NO_THINKING)
    job.write([clean, spelled | {"method": "post"}, chat("no text", NAN)])
    assert job.run() == 1
    assert job.choices()["table"] == job.choices()["clean"]
    assert "needs 'content'" in job.rows()[3]["error"]["message"]


# Defaults


def test_what_a_line_leaves_out_comes_from_the_model(opinionated):
    job, hot = opinionated, {"temperature": 3, "ignore_eos": True}
    job.write(
        [
            completion("left out", **hot),
            completion("greedy", ignore_eos=True, max_tokens=3),
            completion("own", **hot, top_k=0, max_tokens=5),
            chat("chat", ignore_eos=True),
            chat("longer", ignore_eos=True, max_completion_tokens=4),
        ]
    )
    assert job.run() == 0
    bodies = job.bodies()
    lengths = {custom_id: body["usage"]["completion_tokens"] for custom_id, body in bodies.items()}
    assert lengths == {"left out": 3, "greedy": 3, "own": 5, "chat": 3, "longer": 4}
    left_out, greedy, own = (bodies[name]["choices"][0]["text"] for name in ("left out", "greedy", "own"))
    assert left_out == greedy and not own.startswith(greedy)


def test_the_models_limit_may_leave_room_for_min_tokens(engine):
    builder = RequestBuilder(read(completion("a", min_tokens=30)), engine.model, {"max_tokens": 40})
    request = builder.build(0, engine.factory, "a")
    assert (request.params.min_tokens, request.params.max_tokens) == (30, 40)


def test_a_seed_of_minus_one_is_no_seed(job):
    answers = []
    for seed in (None, -1):
        job.write(completion(name, "Product:", temperature=3, max_tokens=4, seed=seed) for name in "ab")
        assert job.run() == 0
        answers.append(texts(job))
        job.output.unlink()
    assert answers[0] == answers[1] and answers[0]["a"] != answers[0]["b"]


# `batch_v1_sampled` and `batch_v2` have one input, and outputs that are cut off in the second row. Neither changes.


def test_a_job_of_version_1_keeps_its_defaults_through_every_resume(opinionated):
    job = opinionated
    job.input.write_text((DATA / "batch_v1_sampled" / "in.jsonl").read_text().replace("-1", str(2**64 - 1)))
    assert job.run("--generation-config=vllm") == 0
    expected = texts(job)
    assert expected["minus one"] == expected["minus one again"] != expected["b"]
    del expected["a"]  # the row that the fixture has

    shutil.copytree(DATA / "batch_v1_sampled", job.input.parent, dirs_exist_ok=True)
    begun = job.output.read_bytes()
    for flags in ((), (), ("--generation-config=vllm",)):
        assert job.run(*flags) == 0 and "keeps that version's defaults" in job.err
        assert expected.items() <= texts(job).items()
        assert {row["hybridlm"]["version"] for row in job.rows().values()} == {1}
        # Only a row that this release wrote is left to say which defaults the job has.
        rows = job.output.read_bytes().splitlines(keepends=True)
        job.output.write_bytes(rows[1] + rows[2][:50])

    job.output.write_bytes(begun)
    job.assert_refused("hf_overrides", '--hf-overrides={"rms_norm_eps": 1e-5}')
    for flags in ((), ("--generation-config=vllm",)):  # with no whole row, there are no defaults to keep
        job.output.write_bytes(begun[:50])
        assert job.run(*flags) == 0
        assert {row["hybridlm"]["version"] for row in job.rows().values()} == {2}


def test_a_job_of_version_2_resumes_with_its_own_settings_only(job):
    shutil.copytree(DATA / "batch_v2", job.input.parent, dirs_exist_ok=True)
    kept = job.output.read_bytes().rpartition(b"\n")[0]
    seed, generation_config, overrides = VERSION_2_FLAGS
    job.assert_refused("generation_config", seed, overrides)
    job.assert_refused("hf_overrides", seed, generation_config)
    job.assert_refused("kv_cache_dtype", *VERSION_2_FLAGS, "--kv-cache-dtype=fp8")
    job.assert_refused("quantization", *VERSION_2_FLAGS, "--quantization=int8")
    assert job.run(*VERSION_2_FLAGS) == 0
    assert job.output.read_bytes().startswith(kept) and len(job.bodies()) == 5


def test_an_override_that_strict_json_lacks_is_kept_too(job):
    job.write([completion("a")])
    flag = '--hf-overrides={"time_step_limit": [0, Infinity]}'
    assert job.run(flag) == job.run(flag) == 0 and len(job.rows()) == 1
    job.assert_refused("time_step_limit", flag.replace("Infinity", "1"))

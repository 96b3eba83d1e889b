"""`hybridlm run-batch` on the embedded model. All runs in this process share one engine, with small pools."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from benchmarks.batch import distinct_tokens, shuffled_prompts, write_input
from hybridlm import SamplingParams
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.startup import start
from hybridlm.loading.model_files import DEMO_FOLDER
from hybridlm.options import Options
from serving.batch.feeder import Feeder, Task
from serving.batch.ledger import prefix_key
from serving.cli import main
from serving.cli.flags import as_flags
from serving.openai.body import read_body
from serving.openai.reply import split_thinking, split_tool_calls
from tests.photos import data_url, file_bytes, image_part, photo

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "tests" / "data" / "batch_v1"
"""A job with `--seed 7` whose output is cut off in its fourth row. It never changes."""
EXAMPLE = json.loads((DEMO_FOLDER / "example.json").read_text())
SIZES = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_tokens": 2048,
    "num_snapshot_slots": 4,
}
MARKER = "<|mamba_checkpoint|>"
KETTLE = "Product: kettle\nColor: red\nMaterial: steel\nPrice: $35\n"
COLOR = f"{KETTLE}Question: What is the color?\nAnswer:"
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def engine():
    return start(Options(model="demo", enforce_eager=True, **SIZES))


class Job:
    def __init__(self, folder, capsys):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.num_starts = 0
        self._capsys = capsys

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
        self.input.write_bytes("".join(f"{text}\n" for text in texts).encode(errors="surrogateescape"))

    def run(self, *flags, model="demo"):
        status = main(["run-batch", model, "-i", str(self.input), "-o", str(self.output), *flags])
        self.out, self.err = self._capsys.readouterr()
        return status

    def rows(self):
        """By line number, after the checks that hold for every output."""
        rows = [json.loads(text) for text in self.output.read_text("ascii").splitlines()]
        for row in rows:
            json.dumps(row, ensure_ascii=False, allow_nan=False).encode()
            if row["error"] is None:
                body = row["response"]["body"]
                kind = ChatCompletion if body["object"] == "chat.completion" else Completion
                usage = kind.model_validate(body, strict=True).usage
                assert 0 <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
                assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        by_line = {row["hybridlm"]["line"]: row for row in rows}
        assert len(by_line) == len({row["id"] for row in rows}) == len(rows)
        return by_line

    def bodies(self):
        return {row["custom_id"]: row["response"]["body"] for row in self.rows().values() if row["error"] is None}

    def choices(self):
        return {custom_id: body["choices"] for custom_id, body in self.bodies().items()}

    def assert_refused(self, message, *flags, **keywords):
        """In one line, before the model loads, and with the output as it was."""
        before, num_starts = self.output.exists() and self.output.read_bytes(), self.num_starts
        assert self.run(*flags, **keywords) == 2
        assert message in self.err and self.err.count("\n") == 1
        assert (self.output.exists() and self.output.read_bytes(), self.num_starts) == (before, num_starts)


@pytest.fixture
def job(engine, tmp_path, capsys, monkeypatch):
    job = Job(tmp_path, capsys)

    def shared_start(options):
        job.num_starts += 1
        engine.loop.reset_prefix_cache()
        return engine

    monkeypatch.setattr("serving.batch.job.start", shared_start)
    yield job
    stats = engine.loop.stats()
    assert stats.running_sequences == stats.waiting_sequences == 0


def completion(custom_id, prompt=COLOR, **body):
    body = {"model": "demo", "prompt": prompt, "temperature": 0, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def chat(custom_id, content=f"{KETTLE}What is the color?", **body):
    body = {"model": "demo", "messages": [{"role": "user", "content": content}], "temperature": 0, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def sampled(count):
    """Equal but for their ids, and with no seed."""
    return [completion(f"r{index}", "Product:", temperature=3, max_tokens=3) for index in range(count)]


# Answers


def test_chats(job):
    job.write(
        [
            chat("thinks", user="me", stream=False, stop=None),
            chat(
                "direct",
                [{"type": "text", "text": f"{KETTLE}{MARKER}What is the color?"}],
                chat_template_kwargs=NO_THINKING,
                n=2,
            ),
            chat("cut", max_tokens=50, max_completion_tokens=2),
            chat("calls", EXAMPLE["tool_question"], tools=[EXAMPLE["tool"]]),
            chat("may not call", EXAMPLE["tool_question"], tools=[EXAMPLE["tool"]], tool_choice="none", max_tokens=20),
        ]
    )
    assert job.run() == 0
    choices = job.choices()
    (thinks,), (cut,), (calls,) = choices["thinks"], choices["cut"], choices["calls"]
    assert (thinks["message"]["content"], thinks["finish_reason"]) == ("red", "stop")
    assert thinks["message"]["reasoning_content"].startswith("Look up the color")
    assert [(choice["index"], choice["message"]) for choice in choices["direct"]] == [
        (index, {"role": "assistant", "content": "red", "refusal": None}) for index in (0, 1)
    ]
    assert (cut["message"]["content"], cut["finish_reason"]) == ("", "length")
    assert job.bodies()["cut"]["usage"]["completion_tokens"] == 2
    assert (calls["message"]["content"], calls["finish_reason"]) == (None, "tool_calls")
    (call,) = calls["message"]["tool_calls"]
    assert call["function"] == {"name": "check_stock", "arguments": '{"product": "desk"}'}
    assert "tool_calls" not in choices["may not call"][0]["message"]


def test_completions(job, engine):
    encode = engine.rules.tokenizer.encode
    price = COLOR.replace("color", "price")
    job.write(
        [
            completion("text", model="gpt-4o-mini"),
            completion("ids", encode(COLOR)),
            completion("many", [COLOR, price], n=2),
            completion("endless", ignore_eos=True, top_k=1, min_p=0.1, presence_penalty=0.1),
            completion("stopped", price, stop="5"),
            completion("biased", max_tokens=1, logit_bias={str(encode("a")[0]): 100}),
            completion("salted", cache_salt="mine"),
            *(completion(f"seeded {index}", "Product:", temperature=3, seed=5) for index in (0, 1)),
        ]
    )
    assert job.run() == 0
    texts = {name: [choice["text"].strip() for choice in choices] for name, choices in job.choices().items()}
    assert texts["text"] == texts["ids"] == texts["salted"] == ["red"]
    assert (texts["many"], texts["stopped"], texts["biased"]) == (["red", "red", "$35", "$35"], ["$3"], ["a"])
    assert texts["seeded 0"] == texts["seeded 1"]
    bodies = job.bodies()
    assert [choice["index"] for choice in bodies["many"]["choices"]] == [0, 1, 2, 3]
    assert bodies["many"]["usage"]["prompt_tokens"] == len(encode(COLOR)) + len(encode(price))
    assert bodies["endless"]["usage"]["completion_tokens"] == 16
    assert bodies["salted"]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert bodies["text"]["model"] == "demo" and "Line 1 names the model 'gpt-4o-mini'" in job.err


def test_log_probabilities(job, engine):
    lead, follow = engine.rules.tokenizer.encode("é")
    # The penalty makes the second byte of the character follow the first.
    split = {"max_tokens": 2, "logit_bias": {lead: 1500, follow: 1000}, "repetition_penalty": 2}
    job.write(
        [
            chat("chat", logprobs=True, top_logprobs=3, chat_template_kwargs=NO_THINKING),
            chat("split", logprobs=True, top_logprobs=2, **split),
            completion("text", COLOR.replace("color", "price"), logprobs=2),
        ]
    )
    assert job.run() == 0
    choices = {name: choice for name, (choice,) in job.choices().items()}
    for entry in choices["chat"]["logprobs"]["content"]:
        top = entry.pop("top_logprobs")
        assert len(top) == 3 and top[0] == entry and top[0]["logprob"] > top[1]["logprob"] > top[2]["logprob"]
    entries = choices["split"]["logprobs"]["content"]
    assert [(entry["token"], entry["bytes"]) for entry in entries] == [("bytes:\\xc3", [195]), ("bytes:\\xa9", [169])]
    assert all(len(entry["top_logprobs"]) == 2 for entry in entries)
    text, columns = choices["text"]["text"], choices["text"]["logprobs"]
    assert all(len(top) == 2 for top in columns["top_logprobs"])
    starts = zip(columns["tokens"][:-1], columns["text_offset"], strict=False)
    assert len(columns["tokens"]) > 2 and all(text.startswith(token, offset) for token, offset in starts)


def test_structured_outputs(job):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    as_format = {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": schema}}
    job.write(
        [
            chat("schema", response_format=as_format, max_tokens=40),
            chat("object", response_format={"type": "json_object"}, max_tokens=3),
            completion("choice", structured_outputs={"choice": ["yes", "no"], "regex": None}),
            completion("free", response_format={"type": "text"}),
            completion("bad", structured_outputs={"regex": "("}),
        ]
    )
    assert job.run() == 1
    choices = {name: choice for name, (choice,) in job.choices().items()}
    assert json.loads(choices["schema"]["message"]["content"]).keys() == {"ok"}
    assert choices["object"]["message"]["content"].startswith("{")
    assert choices["choice"]["text"] in ("yes", "no") and choices["free"]["text"] == " red"
    assert "regex" in job.rows()[5]["error"]["message"]


@pytest.mark.parametrize(
    ("text", "prompt_end", "expected"),
    [
        ("a\n</think>\n\nb</think>", "<think>\n", ("a", "b</think>")),
        ("<think>a</think>b", "assistant\n", ("a", "b")),
        (" a</think>b", "<think>\n\n</think>\n\n", (None, " a</think>b")),
    ],
)
def test_thinking_is_split_off_only_if_a_block_was_opened(text, prompt_end, expected):
    assert split_thinking(text, prompt_end) == expected


def test_tool_calls_in_both_syntaxes():
    types = {"s": "string", "n": "number", "b": "boolean", "a": "array", "o": ["string", "null"], "x": "number"}
    tools = [{"function": {"name": "f", "parameters": {"properties": {key: {"type": types[key]} for key in types}}}}]
    values = {"s": "5", "n": "5", "b": "True", "a": '["x"]', "o": "None", "x": "NaN", "other": "one\ntwo"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    kept = "<tool_call>nonsense</tool_call><tool_call>\n<function=f>"
    text = f"Sure.\n<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    text += '<tool_call>{"name": "g", "arguments": {}}'
    assert split_tool_calls(f"{text}</tool_call>{kept}", tools) == (
        f"Sure.\n{kept}",
        [("f", {"s": "5", "n": 5, "b": True, "a": ["x"], "o": None, "x": "NaN", "other": "one\ntwo"}), ("g", {})],
    )


# Bad input


def test_a_bad_line_is_an_error_row_and_the_rest_go_on(job, monkeypatch):
    monkeypatch.setattr("serving.batch.input.MAX_LINE", 20_000)
    strict = {"type": "function", "function": {"name": "f", "strict": True}}
    bad = [
        ("[1]", None, "invalid_json_line", "JSON object"),
        ('{"custom_id": "torn", "body', None, "invalid_json_line", "column"),
        ("[" * 15_000, None, "invalid_json_line", "JSON"),
        ("x" * 50_000, None, "line_too_long", "characters"),
        (completion("latin", "caf\udce9"), "latin", "invalid_encoding", "UTF-8"),
        (json.dumps(completion("half", "\ud83d")), "half", "invalid_request", "surrogate"),
        (json.dumps(completion("\ud83d")), None, "invalid_custom_id", "surrogate"),
        (json.dumps(completion("name", **{"\ud83d": 1})), "name", "invalid_request", "\\ud83d"),
        (completion(None), None, "invalid_custom_id", "has none"),
        (completion(7), None, "invalid_custom_id", "it is 7"),
        (completion("latin"), None, "duplicate_custom_id", "'latin' is that of line 5"),
        (completion("url") | {"url": "/v1/embeddings"}, "url", "invalid_url", "/v1/embeddings"),
    ]
    refused = [
        (completion("method") | {"method": "GET"}, "POST"),
        (completion("body") | {"body": []}, "body"),
        (completion("outside") | {"max_tokens": 5}, "max_tokens"),
        (completion("no prompt", None), "no prompt"),
        (completion("number", 5), "prompt must be"),
        (completion("long", "word " * 600), "max_model_len"),
        (completion("wide", ["a"] * 3, n=2000), "4096"),
        (completion("cold", temperature=-1), "temperature"),
        (completion("typo", temprature=1), "Did you mean temperature?"),
        (completion("echo", echo=True), "echo"),
        (completion("format", response_format={"type": "yaml"}), "response_format"),
        (completion("grammar", structured_outputs={"grammar": "root ::= x"}), "grammar"),
        (chat("effort", reasoning_effort="high"), "reasoning_effort"),
        (chat("top", top_logprobs=2), "needs logprobs"),
        (chat("forced", tools=[EXAMPLE["tool"]], tool_choice="required"), "tool_choice"),
        (chat("strict", tools=[strict]), "strict"),
        (chat("both", tools=[EXAMPLE["tool"]], response_format={"type": "json_object"}), "tools"),
        (chat("messages", messages=[5]), "messages[0]"),
        (chat("image", [image_part(data_url(file_bytes(photo(8, 8))))]), "no vision tower"),
    ]
    bad += [(line, line["custom_id"], "invalid_request", message) for line, message in refused]
    job.write([*(line for line, *_ in bad), "", completion("good")])
    assert job.run() == 1
    rows = job.rows()
    for number, (_, custom_id, code, message) in enumerate(bad, 1):
        row = rows.pop(number)
        assert (row["custom_id"], row["response"], row["error"]["code"]) == (custom_id, None, code)
        assert row["error"]["line"] == number and row["error"]["message"].startswith(f"Line {number}: ")
        assert message in row["error"]["message"]
    assert list(rows) == [len(bad) + 2] and job.choices()["good"][0]["text"] == " red"
    assert "Bad lines" in job.err and f"1 answered, {len(bad)} failed" in job.out
    assert job.run() == 1 and job.num_starts == 1


def test_a_line_that_breaks_the_engine_does_not_stop_the_job(job, monkeypatch):
    monkeypatch.setattr(RequestFactory, "from_chat", lambda *arguments, **keywords: {}["surprise"])
    job.write([chat("a"), completion("b")])
    assert job.run() == 1
    assert "KeyError" in job.rows()[1]["error"]["message"] and list(job.bodies()) == ["b"]


SCRIPTS = ["é 水壶 إبريق 🫖", "a\u2028b\u2029c\x85d"]
CLEAN = "".join(json.dumps(completion(text, text, max_tokens=2), ensure_ascii=False) + "\n" for text in SCRIPTS)


def test_the_form_of_the_file_does_not_change_the_results(job):
    job.input.write_bytes(CLEAN.encode())
    assert job.run() == 0
    expected = job.choices()
    assert sorted(expected) == sorted(SCRIPTS)
    for data in (
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
        ("\n" + CLEAN.replace("\n", "\r\n \t\r\n")).encode(),
        "".join(json.dumps(json.loads(text)) + "\n" for text in CLEAN.split("\n")[:-1]).encode(),
    ):
        job.input.write_bytes(data)
        job.output.unlink()
        assert job.run() == 0
        assert job.choices() == expected


def test_the_input_may_be_a_pipe(job):
    os.mkfifo(job.input)
    threading.Thread(target=job.input.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert job.run() == 0 and len(job.rows()) == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (json.dumps(sampled(2)).encode(), "JSON array"),
        (json.dumps(sampled(2), indent=2).encode(), "JSON array"),
        (("[\n" + ",\n".join(map(json.dumps, sampled(2))) + "\n]").encode(), "JSON array"),
        (json.dumps(completion("a"), indent=2).encode(), "no line that is a JSON object"),
        (b'{"prompt": "a"}\n', "custom_id, method, url and body"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16, but is damaged or cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_batch_is_refused(job, data, message):
    if data is not None:
        job.input.write_bytes(data)
    job.assert_refused(message)


# Whose output it is


def test_another_jobs_output_is_left_alone(job, tmp_path):
    job.write(sampled(2))
    assert job.run() == 0
    first, second = job.output.read_bytes().splitlines(keepends=True)
    job.assert_refused('made with {"model": "demo"}, not {"model": "other"}', model="other")
    job.assert_refused('"seed": 1', "--seed=1")
    for content, message in (
        (b"notes\n", "not written by run-batch"),
        (b'{"id": "batch_req_123", "custom_id": "r0"}', "not written by run-batch"),
        (b"\0\0\0", "not written by run-batch"),
        (first + b"notes", "line 2 is damaged"),
        (first[:-9] + b"\n" + second[:-9], "line 1 is damaged"),
        (first + first, "one too many"),
        (first.replace(b'"version": 2', b'"version": 3'), "format version 3"),
        (first + second.replace(b'"version": 2', b'"version": 1'), "the rows before it have 2"),
    ):
        job.output.write_bytes(content)
        job.assert_refused(message)
    job.write(sampled(3))
    for content, message in ((first + second[:-9], "another input"), (first[:60], "damaged")):
        job.output.write_bytes(content)
        job.assert_refused(message)


def test_an_output_that_cannot_serve_is_refused(job, tmp_path):
    job.write(sampled(1))
    job.assert_refused("window", "--window=0")
    job.output.hardlink_to(job.input)
    job.assert_refused("is the input")
    job.output = tmp_path / "missing" / "out.jsonl"
    job.assert_refused("Cannot write")
    job.output = tmp_path / "busy.jsonl"
    with job.output.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        job.assert_refused("Another run")
    job.output = tmp_path
    assert job.run() == 2 and "regular file" in job.err


def test_a_mistyped_model_does_not_claim_the_output(job, tmp_path, monkeypatch):
    job.write(["bad", completion("a")])
    with monkeypatch.context() as patch:
        patch.setattr("serving.batch.job.start", start)
        assert job.run(model=str(tmp_path)) == 2
    assert job.run() == 1 and len(job.rows()) == 2


# Resuming


def test_a_run_resumes_from_any_cut_with_the_same_samples(job):
    job.write(sampled(6))
    assert job.run() == 0
    whole, expected = job.output.read_bytes(), job.choices()
    assert len({choice["text"] for (choice,) in expected.values()}) > 3
    end = whole.index(b"\n") + 1
    cuts = [whole[:size] for size in (0, 1, 20, end - 1, end, end + 100, len(whole) - 1)]
    rewritten = json.dumps(json.loads(whole[:end]), sort_keys=True).encode()
    for content in (*cuts, whole[:end] + b"\0" * 50, whole[end:], rewritten):
        job.output.write_bytes(content)
        assert job.run("--max-num-seqs=4", "--window=2") == 0
        assert job.choices() == expected
        assert job.output.read_bytes().startswith(content[: content.rfind(b"\n") + 1])
    job.output.write_bytes(whole)
    job.input.write_bytes(job.input.read_text().replace("\n", "\r\n").encode("utf-16"))
    num_starts = job.num_starts
    assert job.run() == 0
    assert (job.output.read_bytes(), job.num_starts) == (whole, num_starts)


def test_a_half_finished_job_of_version_1_resumes(job):
    shutil.copy(VERSION_1 / "in.jsonl", job.input)
    shutil.copy(VERSION_1 / "out.jsonl", job.output)
    kept = job.output.read_bytes().rpartition(b"\n")[0]
    assert job.run("--seed=7") == 1
    assert job.output.read_bytes().startswith(kept) and "Earlier runs wrote 3" in job.out
    assert sorted(job.rows()) == [1, 2, 4, 5, 6, 7] and len(job.bodies()) == 5


KILLED_AT_THE_FIFTH_ROW = """
import os, signal, sys
from serving.batch.output import OutputFile
from serving.cli import main

def write(self, row, write=OutputFile.write):
    write(self, row)
    if self.num_rows == 5:
        os.kill(os.getpid(), signal.SIGKILL)

OutputFile.write = write
main(sys.argv[1:])
"""


def test_after_a_kill_the_same_command_resumes(job):
    job.write(sampled(20))
    assert job.run() == 0
    expected = job.choices()
    job.output.unlink()
    command = ["run-batch", "demo", "-i", job.input, "-o", job.output, *as_flags(SIZES)]
    done = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FIFTH_ROW, *command], cwd=ROOT, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert len(job.rows()) == 5
    assert job.run(*as_flags(SIZES)) == 0
    assert job.choices() == expected and "has 5 of 20 rows" in job.err


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("fault", ["Ctrl-C", "device", "full disk", "edit"])
def test_a_run_that_is_stopped_leaves_whole_rows_and_resumes(job, engine, monkeypatch, fault):
    job.write(sampled(30))
    original, dispatch = job.input.read_bytes(), engine.loop.runner.dispatch

    class SmallDisk(io.FileIO):
        def write(self, data):
            if (room := 3000 - job.output.stat().st_size) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:room])

    def faulty(*arguments):
        if job.output.stat().st_size:
            if fault == "device":
                raise RuntimeError("out of memory")
            signal.raise_signal(signal.SIGINT) if fault == "Ctrl-C" else job.write(sampled(31))
        return dispatch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("serving.batch.feeder.MAX_WAITING", 0)
        if fault == "full disk":
            patch.setattr("serving.batch.output.io", SimpleNamespace(FileIO=SmallDisk))
        else:
            patch.setattr(engine.loop.runner, "dispatch", faulty)
        if fault == "device":
            with pytest.raises(RuntimeError):
                job.run()
        else:
            status, message = {"Ctrl-C": (130, ""), "full disk": (2, "No space"), "edit": (2, "changed while")}[fault]
            assert job.run() == status
            assert message in job.err and "The same command resumes" in job.err
    assert 0 < len(job.rows()) < 30
    job.input.write_bytes(original)
    assert job.run() == 0 and len(job.bodies()) == 30


# Sharing and memory


def test_a_shuffled_file_prefills_little_more_than_its_distinct_tokens(job, engine, monkeypatch):
    """The engine is shown only a few lines at a time, as with long prompts, so the order has to be the window's."""
    monkeypatch.setattr("serving.batch.feeder.MAX_WAITING", 32)
    prompts = shuffled_prompts(100)
    write_input(job.input, prompts, max_tokens=1)
    before = engine.loop.stats().prefill_tokens
    assert job.run() == 0
    computed = engine.loop.stats().prefill_tokens - before
    assert computed <= 1.05 * distinct_tokens(map(engine.rules.tokenizer.encode, prompts))
    usages = [body["usage"] for body in job.bodies().values()]
    saved = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert len(usages) == 1000 and computed + saved == sum(usage["prompt_tokens"] for usage in usages)
    assert f"{computed:,} prompt tokens computed, {saved:,} saved" in job.out and "1000/1000" in job.err


def test_the_order_follows_the_prompt_and_not_its_spelling():
    def key(content, **fields):
        return prefix_key(
            read_body({"messages": [{"content": content, "role": "user"}], **fields}, is_chat=True), MARKER
        )

    assert key("ab", seed=1) == key(f"a{MARKER}b") == key([{"type": "text", "text": "a"}, {"text": "b"}])
    assert key("abc").startswith(key("ab"))
    assert not key("abc", cache_salt="x").startswith(key("a")) and key("a", tools=[EXAMPLE["tool"]]) != key("a")
    first, second = (key([image_part("data:," + "x" * 10_000 + end), "a"]) for end in "12")
    assert first != second and len(first) < 100


def test_the_batch_stays_full_where_a_window_ends(job, engine):
    job.write(sampled(32))
    steps = []
    for window in (3, 32):
        before = engine.loop.stats().steps
        assert job.run(f"--window={window}") == 0
        steps.append(engine.loop.stats().steps - before)
        job.output.unlink()
    assert steps[0] == steps[1]


@pytest.mark.parametrize(
    ("num_tokens", "num_images", "expected"), [(10, 0, 2048), (100_000, 0, 38), (10, 1, 2048), (10, 5000, 8)]
)
def test_the_queue_is_bounded_by_count_and_by_memory(num_tokens, num_images, expected):
    class Stub:
        def __init__(self, **attributes):
            vars(self).update(attributes)

    def first_step():
        raise InterruptedError

    images = [Stub(patches=Stub(nbytes=50 << 20)) for _ in range(num_images)]
    prompts = (
        Stub(token_ids=range(num_tokens), images=[(0, images[index % num_images])] if images else [])
        for index in range(5000)
    )
    params, queued = SamplingParams(), []
    loop = Stub(
        scheduler=Stub(num_running=0), submit=lambda new, *_, **__: queued.extend(new), step=first_step, abort=len
    )
    with pytest.raises(InterruptedError):
        next(Feeder(loop).run(Task(1, "a", None, [Stub(params=params, prompt=prompt)]) for prompt in prompts))
    assert len(queued) == expected

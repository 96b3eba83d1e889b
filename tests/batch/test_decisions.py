"""Lines that ask for decisions."""

import json
import math
import random
import shutil
from dataclasses import replace

import pytest

from hybridlm.engine import Request
from serving.batch.order import prefix_key
from tests.batch.support import DATA, EXAMPLE, KETTLE, MARKER, chat, completion, read

COLOR = {"type": "choice", "instructions": "What is the color?", "choices": [{"value": "red"}, {"value": "blue"}]}
STEEL = {"type": "predicate", "name": "steel", "instructions": "Is it made of steel?"}
PRICE = {"type": "score", "instructions": "How high is the price?", "levels": [{"label": "low"}, {"label": "high"}]}


def decision(custom_id, text=KETTLE, questions=(COLOR, STEEL, PRICE), **body):
    body = {"model": "demo", "input": text, "questions": list(questions), **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/decisions", "body": body}


def probabilities(body):
    return [each["probability"] for answer in body["answers"] for each in answer.get("probabilities", [answer])]


def shape(value):
    """Its keys and types."""
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return list(map(shape, value)) if isinstance(value, list) else type(value)


def test_decisions_are_answered_beside_other_lines_and_a_bad_one_is_an_error_row(job):
    refused = [
        (decision("typo", questions=[COLOR | {"type": "choise"}]), "Did you mean choice?"),
        (decision("sampled", temperature=0), "temperature"),
        (decision("no input", math.nan), "no input"),
        (decision("long", "word " * 600), "max_model_len"),
        (decision("number", questions=[COLOR | {"choices": [{"value": 1.0}, {"value": 2.0}]}]), "choices[0].value"),
    ]
    good = [decision("red"), completion("text"), decision("blue", KETTLE.replace("red", "blue")), chat("chat")]
    job.write([*(line for line, _ in refused), *good])
    assert job.run() == 1
    for number, (_, message) in enumerate(refused, 1):
        error = job.rows()[number]["error"]
        assert error["code"] == "invalid_request" and message in error["message"]
    bodies = job.bodies()
    assert bodies.keys() == {"red", "blue", "text", "chat"}
    for color in ("red", "blue"):
        assert [answer["type"] for answer in bodies[color]["answers"]] == ["choice", "predicate", "score"]
        assert (bodies[color]["answers"][0]["choice"], bodies[color]["model"]) == (color, "demo")


def test_a_decision_that_the_model_fails_is_a_server_error(job, monkeypatch):
    monkeypatch.setattr(Request, "end_of_scoring", lambda _: "error")
    job.write([decision("a"), completion("b")])
    assert job.run() == 1 and job.bodies().keys() == {"b"}
    assert job.rows()[1]["error"]["code"] == "server_error" and "not finite" in job.rows()[1]["error"]["message"]


def test_shuffled_decisions_compute_each_input_once_and_the_summary_counts_it(job, engine, monkeypatch):
    """The cache holds only a few of the inputs, and the engine is shown only a few lines at a time."""
    monkeypatch.setattr("serving.jobs.feeder.MAX_WAITING", 16)
    inputs = [f"{number}\n{EXAMPLE['listing']}" for number in range(10, 26)]
    lines = [decision(text + part[0]["type"], text, part) for text in inputs for part in ([COLOR, STEEL], [PRICE])]
    random.Random(0).shuffle(lines)
    job.write(lines)
    before = engine.stats().prefill_tokens
    assert job.run() == 0
    computed = engine.stats().prefill_tokens - before
    wholes = [read(decision("whole", text)) for text in inputs]
    requests = [engine.factory.decide(body.messages, body.questions) for body in wholes]
    assert computed <= 1.05 * sum(request.num_tree_tokens for request in requests)
    saved = int(job.out.partition("computed, ")[2].split()[0].replace(",", ""))
    assert computed + saved == pytest.approx(sum(request.num_separate_tokens for request in requests), rel=0.02)


def test_nothing_counts_as_saved_with_caching_off(job, engine, monkeypatch):
    monkeypatch.setattr(engine.factory, "model", replace(engine.model, share_prefixes=False))
    job.write([decision("a")])
    assert job.run() == 0 and " 0 saved" in job.out


def test_a_decision_sorts_as_the_chat_of_its_input_does():
    def key(line):
        return prefix_key(read(line), MARKER)

    parts = [{"role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]}]
    assert key(decision("a", "ab")) == key(decision("b", parts, [STEEL])) == key(chat("c", "ab"))
    assert key(decision("a", "ab", cache_salt="x")) == key(chat("c", "ab", cache_salt="x")) != key(chat("c", "ab"))


@pytest.mark.parametrize("gap", [None, math.nan])
def test_a_gap_in_a_table_counts_as_absent(gap):
    def line(gaps):
        data = {"type": "input_json", "data": {"content": [{"size": None}]}, **gaps("text", "image_url")}
        items = [{"role": "user", "content": [data], **gaps("type", "call_id", "name")}]
        questions = [
            COLOR | {"choices": [each | gaps("description") for each in COLOR["choices"]]} | gaps("name", "levels"),
            STEEL | {"instructions": [{"type": "input_text", "text": "Steel?", **gaps("data")}]} | gaps("choices"),
            PRICE | {"levels": [each | gaps("description") for each in PRICE["levels"]]},
        ]
        return decision("a", items, questions, **gaps("model", "cache_salt", "messages", "temperature"))

    body = read(line(lambda *names: dict.fromkeys(names, gap)))
    assert body == read(line(lambda *_: {}))._replace(model=None)
    assert body.messages == [{"role": "user", "content": '{"content": [{"size": null}]}'}]


def test_a_job_with_decisions_resumes_whichever_release_began_it(job):
    """The fixture never changes. Its rows are an `invalid_url` from before decisions, a decision, and a torn one."""
    shutil.copytree(DATA / "batch_v2_decisions", job.input.parent, dirs_exist_ok=True)
    refusal, whole, _ = job.output.read_bytes().splitlines(keepends=True)
    assert job.run() == 1 and "Earlier runs wrote 2" in job.out
    assert job.output.read_bytes().startswith(refusal + whole)
    assert shape(job.rows()[3]) == shape(json.loads(whole))
    resumed = job.bodies()["torn"]

    job.output.write_bytes(whole)  # deleting a row retries its line, whose input is that of the third
    assert job.run() == 0
    assert probabilities(job.bodies()["before decisions"]) == pytest.approx(probabilities(resumed), abs=1e-4)

"""What `hybridlm ask` writes and prints, and how much it computes."""

import json
import re
import shutil
import tracemalloc
from dataclasses import replace

import pytest

from hybridlm.engine import Options, start, with_question
from serving.table.answering import Answered, Answerer
from serving.table.job import Job
from serving.table.questionnaire import Questionnaire, RowInput
from serving.table.summary import Summary
from tests.demo import EXAMPLE, GREEDY, LIMITS, demo_llm
from tests.photos import photo
from tests.table.jobs import COLOR, HEADER, IS_RED, PRICE, ROOT, SIZE, listings
from tests.table.tables import load
from tests.vision_model import write_vision_model

NO_THINKING = {"enable_thinking": False}


def answer(engine, questions, text):
    questionnaire = Questionnaire.read(questions, ["text"])
    (answered,) = Answerer(engine, questionnaire).run([(1, RowInput(text, None))])
    return dict(zip(questionnaire.columns, answered.values, strict=True)), answered


def test_the_example_gets_the_right_answers(job):
    shutil.copy(ROOT / "examples" / "listings.csv", job.input)
    shutil.copy(ROOT / "examples" / "questions.json", job.questions)
    assert job.run("--max-num-seqs", "5") == 0
    assert job.options.max_num_seqs == 5 and job.options.enforce_eager
    rows = job.rows()
    assert len(rows) == 6 and rows[0]["sku"] == "0042"
    assert list(rows[0])[3:] == ["color", "color_confidence", "material", "material_confidence", "price", "error"]
    for row in rows:
        assert f"comes in {row['color']}." in row["description"]
        assert f"made of {row['material']}." in row["description"]
        assert f"costs {row['price']}." in row["description"]
    assert "material: steel (2), glass (2), wood (2)" in job.out and "6 answered, 0 failed" in job.out
    assert re.search(r"6/6 .* [1-9]\d* tokens saved", job.err)


def test_the_docs_questions_file_fills_every_column(job):
    (questions,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "ask.md").read_text(), re.S)
    shutil.copy(ROOT / "examples" / "listings.csv", job.input)
    job.questions.write_text(questions)
    job.output = job.folder / "out.parquet"
    assert job.run() == 0
    kinds = [str, str, str, str, float, bool, float, float, float, str, type(None)]
    assert [list(map(type, row.values())) for row in load(job.output)] == [kinds] * 6


def test_the_cells_are_those_of_decide_and_chat(engine):
    text, llm = "Product: lamp\nColor: blue\nSize: small\nPrice: $12", demo_llm()
    mixed = COLOR | {"name": "mixed", "choices": [{"value": True}, {"value": False}, {"value": "zzz qqq xxx"}]}
    cells, _ = answer(engine, [IS_RED, PRICE, COLOR, SIZE, mixed], text)
    is_red, color, size, either = llm.decide(text, [IS_RED, COLOR, SIZE, mixed], use_tqdm=False)[0].answers
    expected = {
        "is_red": is_red.probability > 0.5,
        "is_red_confidence": max(is_red.probability, 1 - is_red.probability),
        "cost": "$12",
        "hue": color.choice,
        "hue_confidence": color.confidence,
        "bulk": size.score,
        "bulk_confidence": size.confidence,
        "mixed": "true" if either.choice else "false",
        "mixed_confidence": either.confidence,
        "error": None,
    }
    assert cells == pytest.approx(expected, abs=2e-4)


def test_extracts_start_from_the_decisions_prefix(engine):
    text, brand = EXAMPLE["listing"].strip(), PRICE | {"name": "brand", "instructions": "Who makes it?"}
    messages = [{"role": "user", "content": text}]
    decision = engine.factory.decide(messages, list(Questionnaire.read([COLOR, SIZE], ["a"]).questions.values()))
    chats = [with_question(messages, "Answer briefly.\n" + each["instructions"]) for each in (PRICE, brand)]
    prompts = [engine.factory.from_chat(chat, GREEDY, chat_template_kwargs=NO_THINKING).prompt for chat in chats]
    shared, lengths = len(decision.prompt.token_ids), [len(prompt.token_ids) for prompt in prompts]
    assert shared > 100

    before = engine.stats().prefill_tokens
    _, answered = answer(engine, [PRICE, COLOR, brand, SIZE], text)
    assert answered.computed_tokens == engine.stats().prefill_tokens - before
    assert answered.computed_tokens <= decision.num_tree_tokens + sum(lengths) - 2 * shared
    assert answered.computed_tokens + answered.saved_tokens == decision.num_separate_tokens + sum(lengths)


@pytest.mark.parametrize("shares", [True, False])
def test_the_tokens_are_those_that_the_engine_computed(engine, monkeypatch, shares):
    """Twins share their questions too. With caching off, each option computes its row again."""
    monkeypatch.setattr(engine.factory, "model", replace(engine.model, share_prefixes=shares))
    row, before = RowInput(EXAMPLE["listing"], None), engine.stats().prefill_tokens
    answered = list(Answerer(engine, Questionnaire.read([COLOR, SIZE, PRICE], ["text"])).run([(1, row), (2, row)]))
    assert sum(each.computed_tokens for each in answered) == engine.stats().prefill_tokens - before
    assert [each.saved_tokens > 0 for each in answered] == [shares, shares]


@pytest.mark.parametrize(
    ("schema", "cell"),
    [({"const": 'a "b"'}, 'a "b"'), ({"const": {"size": ["é", 2]}}, '{"size":["é",2]}'), ({"type": "null"}, "null")],
)
def test_a_schemas_cell_holds_json_or_a_bare_string(engine, schema, cell):
    assert answer(engine, [PRICE | {"schema": schema}], "Price: $5")[0] == {"cost": cell, "error": None}


def test_an_answer_that_is_cut_off_is_an_error_and_the_others_are_kept(engine, monkeypatch):
    monkeypatch.setattr("serving.table.answering.MAX_ANSWER_TOKENS", 8)
    endless = PRICE | {"name": "story", "schema": {"const": "x y " * 20}}
    cells, _ = answer(engine, [endless, PRICE, COLOR], "Color: red\nPrice: $5")
    assert cells["story"] is None and cells["cost"] == "$5" and cells["hue"] is not None
    assert cells["error"] == "The answer to 'story' was cut off after 8 tokens, which is the limit for an answer."


def test_bad_rows_get_their_errors_and_the_others_go_on(job):
    job.input = job.folder / "in.jsonl"
    rows = [{"id": 1, "text": "Price: $7"}, {"id": 2, "text": "x y " * 5000}, {"id": 3, "text": " "}]
    job.input.write_text("".join(f"{json.dumps(row)}\n" for row in [*rows, {"id": 4, "text": "Price: $8"}]))
    assert job.run("--input-template", "{text}") == 1
    assert job.column("cost") == ["$7", "", "", "$8"]
    first, too_long, empty, last = job.column("error")
    assert "max_model_len" in too_long and "nothing to ask about" in empty and first == last == ""
    assert "Rows with an error: 2\n  row 2 (2): The prompt has" in job.out and "2 answered, 2 failed" in job.out


def test_a_row_that_cannot_be_read_keeps_all_its_cells_in_its_error(job):
    job.write([*listings(3), ("lamp", "red", "$5", stray := "x" * 3000), *listings(1)])
    assert job.run() == 1
    assert job.column("cost") == ["$99", "$98", "$97", "", "$99"] and stray in job.column("error")[3]
    assert "cannot be read, and get an error: 1 of 5. The first is on line 5." in job.err
    assert job.run() == 1 and job.num_starts == 1


def test_a_header_in_another_case_gives_the_same_answers(job):
    assert job.run() == 0
    answers = [list(row.values()) for row in job.rows()]
    job.write(listings(4), [f" {name.upper()}" for name in HEADER])
    job.output = job.folder / "other.csv"
    assert job.run() == 0
    assert [list(row.values()) for row in job.rows()] == answers


def test_rows_with_a_common_prefix_run_together_a_window_at_a_time(job, monkeypatch):
    asked, run = [], Answerer.run
    monkeypatch.setattr(Answerer, "run", lambda self, rows: run(self, (asked.append(row[0]) or row for row in rows)))
    monkeypatch.setattr("serving.table.sheet.DEFAULT_WINDOW", 4)
    job.write(rows := listings(7))
    assert job.run() == 0
    assert asked == [3, 2, 4, 1, 6, 5, 7]
    assert job.column("cost") == [price for _, _, price in rows]


@pytest.mark.parametrize(
    ("question", "flags", "message"),
    [
        (PRICE, ["--image-column", "color"], "the model takes no images"),
        (PRICE | {"instructions": "x y " * 3000}, [], "The question 'cost' cannot be asked of any row. The prompt"),
        (IS_RED | {"instructions": "x y " * 3000}, [], "The question 'is_red' cannot be asked of any row. The"),
    ],
    ids=["image column", "long extract", "long predicate"],
)
def test_what_would_fail_in_every_row_stops_the_job_once(job, question, flags, message):
    job.ask(COLOR, question)
    before = job.files()
    assert job.run(*flags) == 2
    assert job.err.count(message) == 1 and job.files() == before


def test_wrong_arguments_are_refused_before_the_model_loads(job):
    job.assert_refused("Did you mean 'color'?", "--input-template", "{colour}")
    job.assert_refused("max_num_seqs must be", "--max-num-seqs", "0")
    job.assert_refused("Cannot read", "--questions", str(job.folder / "none.json"))
    job.assert_refused("Cannot write", "-o", str(job.folder / "none" / "out.csv"))
    job.assert_refused("xlsx", "-o", str(job.folder / "out.xlsx"))
    job.write([])
    job.assert_refused("no rows")


def test_photos_are_shown_and_a_missing_one_is_its_rows_error(job, tmp_path_factory, unoptimized):
    model = write_vision_model(tmp_path_factory.mktemp("vision"))
    sizes = {"max_model_len": 128, "mm_processor_kwargs": {"max_pixels": 64 * 64}}
    job.engine = start(Options(model=model, enforce_eager=True, **LIMITS, **sizes))
    for seed in (1, 2):
        photo(64, 64, seed).save(job.folder / f"{seed}.png")
    url = "https://shop.invalid/1.png"
    job.write([("a", "1.png"), ("a", "2.png"), ("a", "3.png"), ("a", ""), ("", "1.png"), ("a", url)], ("text", "photo"))
    job.ask(SIZE | {"levels": [{"label": "a"}, {"label": "b"}]})
    assert job.run("--image-column", "Photo") == 1
    first, second, missing, without, alone, remote = job.rows()
    assert len({row["bulk"] for row in (first, second, without, alone)} - {""}) == 4
    assert "There is no file" in missing["error"] and str(job.folder / "3.png") in missing["error"]
    assert job.engine.stats().images_encoded == 2
    assert "photo is missing, and that get an error: 1 of 6. The first is on line 4." in job.err
    assert "judged by their text alone: 1 of 6. The first is on line 5." in job.err
    assert "never fetched, and that get an error: 1 of 6. The first is on line 7." in job.err and remote["error"]


def test_the_summary_has_the_counts_and_the_least_sure_rows():
    summary = Summary(Questionnaire.read([IS_RED, SIZE, PRICE], ["a"]))
    for number, confidence in enumerate([0.9, 0.6, 0.99, 0.7, 0.6], 1):
        summary.add(number, f"s{number}", [number > 2, confidence, 0.4 * number, 1.0, "\x1b[2J\u202e\n", None])
    summary.add(6, "\x07", [None] * 5 + ["no\x9bfile"])
    assert list(summary.lines()) == [
        "is_red: true (3), false (2)",
        "  least sure: row 2 (s2): false, 0.6000",
        "  least sure: row 5 (s5): true, 0.6000",
        "  least sure: row 4 (s4): true, 0.7000",
        "bulk: small (2), large (2), tiny (1)",
        "  least sure: row 1 (s1): tiny, 1.0000",
        "  least sure: row 2 (s2): small, 1.0000",
        "  least sure: row 3 (s3): small, 1.0000",
        r"cost: \x1b[2J\u202e\n (5)",
        "Rows with an error: 1",
        r"  row 6 (\x07): no\x9bfile",
    ]


def test_the_jobs_own_memory_does_not_grow_with_the_rows(job, monkeypatch):
    """With made-up answers, which all differ. The engine's queue has a bound of its own."""

    def answers(self, questionnaire, sheet):
        return (Answered(number, ["red", 1 / number, f"${number}", None]) for number, _ in sheet.unanswered())

    def peak(count):
        job.write(listings(count))
        job.output = job.folder / f"{count}.csv"
        tracemalloc.start()
        try:
            assert job.run() == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(Job, "_answers", answers)
    peak(10)  # imports
    assert peak(8000) - peak(4000) < 4000 * 16
    assert "and others (3,990)" in job.out

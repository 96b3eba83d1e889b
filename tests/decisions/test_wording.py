"""The words of a decision's prompt, what the demo model makes of them, and the benchmark that chose them."""

import json
from collections import Counter
from itertools import permutations

import pytest

from benchmarks.decisions import __main__ as benchmark
from benchmarks.decisions.cases import Case, make_listings
from benchmarks.decisions.figures import Result, summarize
from hybridlm.decisions.wording import Phrase, Wording
from hybridlm.engine import read_question
from tests.demo import demo_llm

PREDICATE = {"type": "predicate", "instructions": " Is it red?\n"}
LEVELS = [{"label": "low", "description": "under $5, or free"}, "high"]


def choice(*values, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "choices": list(values)}


def phrase(question):
    return Wording().phrase(read_question(question, "question"))


@pytest.mark.parametrize(
    ("question", "text", "replies"),
    [
        (PREDICATE, "Answer Yes or No.\nIs it red?", ["Yes", "No"]),
        (choice("red", "red wine", "赤"), "Answer briefly.\nWhich?", ["red", "red wine", "赤"]),
        (
            {"type": "score", "instructions": "How dear?", "levels": LEVELS},
            'Options: "low" (under $5, or free), "high"\nHow dear?',
            ["low", "high"],
        ),
        (
            {"type": "score", "instructions": "How dear?", "levels": ["1", "2"]},
            "Answer briefly.\nHow dear?",
            ["1", "2"],
        ),
        (choice("a", {"value": "b", "description": " "}), "Answer briefly.\nWhich?", ["a", "b"]),
        (choice("赤, b", "a\nb", True), 'Options: "赤, b", "a\\nb", true\nWhich?', ["赤, b", "a\nb", "true"]),
        (choice(True, False), "Options: true, false\nWhich?", ["true", "false"]),
        (choice(True, "true"), 'Options: true, "true"\nWhich?', ["true", '"true"']),
        (choice("a", " a"), 'Options: "a", " a"\nWhich?', ['"a"', '" a"']),
        (choice("a", ""), 'Options: "a", ""\nWhich?', ['"a"', '""']),
    ],
)
def test_the_words_of_a_question(question, text, replies):
    parts, spellings, opening = phrase(question)
    assert ("".join(parts), spellings, opening) == (text, replies, "")


def test_each_part_of_the_instructions_has_its_own_line():
    parts = [{"type": "input_text", "text": "Like this?"}, {"type": "input_image", "image_url": "data:,"}]
    expected = ["Answer briefly.\n", "Like this?", "\n", {"type": "image", "image": "data:,"}]
    assert phrase(choice("a", "b", instructions=parts)) == Phrase(expected, ["a", "b"])


@pytest.mark.parametrize(
    "listing",
    ["Product: kettle\nColor: red\nMaterial: steel", "This kettle is for sale. It is made of steel. It comes in red."],
)
@pytest.mark.parametrize("others", [("blue", "oak"), (True, "wool")], ids=["unlisted", "listed"])
def test_the_demo_chooses_rightly_in_every_order(listing, others):
    asked = {"What color is it?": ("red", "black", others[0]), "What is it made of?": ("steel", *others)}
    questions = [choice(*order, instructions=text) for text, values in asked.items() for order in permutations(values)]
    (decision,) = demo_llm().decide(listing, questions, use_tqdm=False)
    assert [answer.choice for answer in decision.answers] == ["red"] * 6 + ["steel"] * 6


def test_the_benchmarks_answers_follow_from_its_listings():
    listings = make_listings(12, seed=0)
    assert listings == make_listings(12, seed=0) != make_listings(12, seed=1)
    for text, cases in listings:
        stated, prefix, _, described, _, *predicates = cases
        words = text.replace(".", "").split()
        assert [value for value, _ in stated.question.options if value in words] == [stated.truth]
        assert text.split("Gift: ")[1].split("Review")[0].strip() == prefix.truth
        assert [team for team, rule in described.question.options if rule.split()[-1] in words] == [described.truth]
        for case in predicates:
            assert (case.question.instructions[0][:-1].split()[-1] in words) is case.truth
    truths = Counter((case.kind, case.truth) for _, cases in listings for case in cases)
    assert [truths[kind, truth] for kind in ("question", "statement") for truth in (True, False)] == [6] * 4


def test_the_benchmarks_figures():
    case = Case("stated", read_question(choice("a", "b"), "question"), "a")
    steady, swayed = [{"a": 0.9, "b": 0.1}, {"b": 0.1, "a": 0.9}], [{"a": 0.7, "b": 0.3}, {"b": 0.7, "a": 0.3}]
    assert summarize([Result(case, steady), Result(case, swayed)]) == pytest.approx(
        {"chance": 0.5, "accuracy": 0.75, "ECE": 0.15, "Brier": 0.3, "changed": 0.5, "shift": 0.2, "first": 0.75}
    )
    question = read_question(PREDICATE, "question")
    results = [
        Result(Case("question", question, truth), [{True: share, False: 1 - share}])
        for truth, share in ((True, 0.9), (False, 0.7))
    ]
    assert summarize(results) == pytest.approx(
        {"chance": 0.5, "accuracy": 0.5, "ECE": 0.4, "Brier": 0.5, "yes": 1, "AUC": 1}
    )


def test_the_benchmark_compares_every_wording(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "start", lambda *_, **__: demo_llm()._core)
    benchmark.main(["--listings=2", f"--json={tmp_path / 'report.json'}"])
    figures = json.loads((tmp_path / "report.json").read_text())["figures"]
    assert {name: list(table) for name, table in figures.items()} == {
        name: list(candidates) for name, candidates in benchmark.CANDIDATES.items()
    }
    chosen, brief, listed = (figures["choice"][name] for name in ("chosen", "brief", "list"))
    assert chosen["stated"] == brief["stated"] == 1
    assert brief["shift"] < 1e-4 < listed["shift"]
    assert brief["tokens"] < chosen["tokens"] < listed["tokens"]
    assert "list-letters" in capsys.readouterr().out

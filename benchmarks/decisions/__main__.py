"""Compares wordings of a decision's prompt by accuracy, calibration and the effect of the options' order.

docs/decision-prompts.md explains the columns.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import common
from benchmarks.decisions.candidates import FOR_OPTIONS, FOR_PREDICATES
from benchmarks.decisions.cases import Case, Listing, make_listings
from benchmarks.decisions.figures import Result, Shares, summarize
from hybridlm import ChoiceAnswer, PredicateAnswer
from hybridlm.decisions.answers import Answer
from hybridlm.decisions.wording import Wording
from hybridlm.engine import Engine, Options, Question, Request, read_input, start
from serving.cli.flags import add_engine_flags
from serving.jobs.feeder import Feeder

CANDIDATES = {"choice": FOR_OPTIONS, "score": FOR_OPTIONS, "predicate": FOR_PREDICATES}


class _Row(NamedTuple):
    cases: list[Case]
    requests: list[Request]


def measure(engine: Engine, listings: Sequence[Listing], question_type: str, wording: Wording) -> dict[str, float]:
    """`tokens` is the mean length of a question, from the input's end to where the options begin."""
    rows = []
    for text, cases in listings:
        asked = [case for case in cases if case.question.type == question_type]
        questions = [question for case in asked for question in _orders(case.question)]
        rows.append(_Row(asked, [engine.factory.decide(read_input(text), questions, wording=wording)]))
    for _ in Feeder[_Row](engine).run(rows):
        pass
    results = []
    for asked, (request,) in rows:
        answers = iter(request.decision().answers)
        results += [Result(case, [_shares(next(answers)) for _ in _orders(case.question)]) for case in asked]
    lengths = [len(trie.stem) for row in rows for trie in row.requests[0].candidates or ()]
    return summarize(results) | {"tokens": sum(lengths) / len(lengths)}


def _orders(question: Question) -> list[Question]:
    return [question] if question.type == "predicate" else [question, replace(question, options=question.options[::-1])]


def _shares(answer: Answer) -> Shares:
    if isinstance(answer, PredicateAnswer):
        return {True: answer.probability, False: 1 - answer.probability}
    if isinstance(answer, ChoiceAnswer):
        return {each.value: each.probability for each in answer.probabilities}
    return {each.label: each.probability for each in answer.probabilities}


def main(argv: Sequence[str] | None = None) -> None:
    names = list(FOR_OPTIONS | FOR_PREDICATES)
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--types", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--wordings", nargs="+", choices=names, default=names)
    parser.add_argument("--listings", type=int, default=24, help="each has 4 choices, 1 score and 2 predicates")
    parser.add_argument("--listings-seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    add_engine_flags(parser)
    arguments = parser.parse_args(argv)
    if arguments.listings < 1:
        parser.error("--listings must be at least 1.")

    options = Options.from_keywords({"enforce_eager": True} | common.timed_options(arguments))
    engine = start(options, tokenizer_needed_by="This benchmark")
    listings = make_listings(arguments.listings, arguments.listings_seed)
    print(f"{arguments.model} on {common.hardware()}, {len(listings)} listings")
    figures: dict[str, dict[str, dict[str, float]]] = {}
    for question_type in arguments.types:
        table = figures[question_type] = {}
        for name, wording in CANDIDATES[question_type].items():
            if name in arguments.wordings:
                row = table[name] = measure(engine, listings, question_type, wording)
                if len(table) == 1:
                    print(f"\n{question_type:<14}" + "".join(f"{column:>10}" for column in row))
                print(f"{name:<14}" + "".join(f"{value:>10.2f}" for value in row.values()), flush=True)
    common.write_report(arguments, figures)


if __name__ == "__main__":
    main()

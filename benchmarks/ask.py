"""Measures `hybridlm ask`: how its time and memory grow with the table, and what sharing each row's prefix saves.

`scaling` runs the command itself, in a process for each table. `sharing` feeds one engine as the command does. Without
sharing, each question is a decision under a cache salt of its own, so its options still share its prompt.
"""

import csv
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.shapes import SHAPES
from hybridlm import PredicateAnswer
from hybridlm.engine import DEMO_FOLDER, Engine, Options, Request, Tokenizer, read_input, read_questions, start
from hybridlm.loading.model_files import ModelFiles
from serving.jobs.feeder import Feeder
from serving.jobs.progress import Work

SHARED, APART = "with sharing", "without sharing"
_MEASURES = ("scaling", "sharing")
_WORK = re.compile(r"([\d,]+) prompt tokens computed.* in ([\d.]+) s")


def _choice(name: str, instructions: str, *values: str) -> dict[str, Any]:
    choices = [{"value": value} for value in values]
    return {"type": "choice", "name": name, "instructions": instructions, "choices": choices}


def _predicate(name: str, instructions: str) -> dict[str, Any]:
    return {"type": "predicate", "name": name, "instructions": instructions}


_LEVELS = [{"label": label} for label in ("low", "medium", "high")]
QUESTIONS = (
    _choice("color", "What is the color?", "red", "blue", "white", "black"),
    _predicate("assembly", "Is assembly needed?"),
    {"type": "score", "name": "quality", "instructions": "How high is the quality?", "levels": _LEVELS},
    _choice("material", "What is the material?", "oak", "steel", "glass", "cotton"),
    _choice("room", "Which room is it for?", "kitchen", "office", "bedroom", "garden"),
    _choice("season", "Which season is it for?", "spring", "summer", "autumn", "winter"),
    _choice("shape", "What is the shape?", "round", "square", "oval", "rectangular"),
    _choice("size", "What is the size?", "small", "medium", "large"),
    _predicate("used", "Is it in used condition?"),
    _predicate("warranty", "Does it have a warranty?"),
)
"""The first three are one of each type."""


def _listings(num_sentences: int) -> Iterator[str]:
    """Each has a number of its own, and then sentences of the demo's listing."""
    rng, sentences = random.Random(0), json.loads((DEMO_FOLDER / "example.json").read_text())["listing"].splitlines()
    while True:
        yield " ".join([f"{rng.randrange(10**8):08}.", *rng.choices(sentences, k=num_sentences)])


def listings_of(tokenizer: Tokenizer, count: int, num_tokens: int) -> list[str]:
    encoded = (tokenizer.encode(text, add_special_tokens=False) for text in islice(_listings(num_tokens), count))
    return [str(tokenizer.decode(token_ids[:num_tokens])) for token_ids in encoded]


# Scaling


def _run_command(options: dict[str, Any], num_rows: int) -> dict[str, float]:
    """`seconds` is the whole process. `job_seconds` is the command's own figure, which leaves out the start."""
    with tempfile.TemporaryDirectory() as folder:
        table, questions, output, log = (Path(folder, name) for name in ("in.csv", "ask.json", "out.csv", "log"))
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([["listing"], *([text] for text in islice(_listings(4), num_rows))])
        questions.write_text(json.dumps(QUESTIONS[:3]))
        flags = common.as_flags({name: value for name, value in options.items() if name != "model"})
        command = ["ask", options["model"], "-i", table, "-o", output, "--questions", questions, *flags]
        started = time.perf_counter()
        with log.open("w") as file:
            process = subprocess.Popen([sys.executable, "-m", "serving", *command], stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if process.returncode or not (work := _WORK.search(log.read_text())):
            raise SystemExit(f"hybridlm ask failed:\n{log.read_text()}")
        with output.open(newline="") as file:
            num_answered = sum(bool(row["color"]) for row in csv.DictReader(file))
    return {
        "rows": num_answered,
        "computed_tokens": int(work[1].replace(",", "")),
        "seconds": seconds,
        "job_seconds": float(work[2]),
        "peak_mib": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    }


def _scaling(options: dict[str, Any], arguments: Namespace) -> list[dict[str, float]]:
    _run_command(options, arguments.rows)  # fills the compilation cache, so that compiling adds to neither peak
    small, large = (_run_command(options, rows) for rows in (arguments.rows, 10 * arguments.rows))
    print(f"{'rows':>16}{'tokens computed':>16}{'seconds':>16}{'without start':>16}{'peak MiB':>16}")
    for row in (small, large):
        print("".join(f"{value:>16.1f}" if "seconds" in name else f"{value:>16.0f}" for name, value in row.items()))
    print("".join(f"{large[name] / max(small[name], 0.1):>15.2f}x" for name in small), flush=True)
    return [small, large]


# Sharing


class _Row(NamedTuple):
    requests: list[Request]


def _answer(engine: Engine, listings: list[str], *, shared: bool) -> tuple[Work, list[float]]:
    """From an empty cache, and from text. Returns every option's probability."""
    engine.reset_prefix_cache()
    before, started = engine.stats(), time.perf_counter()
    questions = read_questions(list(QUESTIONS))
    groups = {None: questions} if shared else {question.name: [question] for question in questions}
    rows = [
        _Row([engine.factory.decide(messages, group, cache_salt=salt) for salt, group in groups.items()])
        for messages in map(read_input, listings)
    ]
    for _ in Feeder[_Row](engine).run(rows):
        pass
    probabilities = list(_probabilities(request for row in rows for request in row.requests))
    return Work.between(before, engine.stats(), time.perf_counter() - started), probabilities


def _probabilities(requests: Iterable[Request]) -> Iterator[float]:
    for answer in (answer for request in requests for answer in request.decision().answers):
        if isinstance(answer, PredicateAnswer):
            yield answer.probability
        else:
            yield from (each.probability for each in answer.probabilities)


def _sharing(options: dict[str, Any], arguments: Namespace) -> dict[str, Any]:
    """The first round compiles what the others need, and is not timed."""
    engine = start(Options.from_keywords({"enforce_eager": True} | options), tokenizer_needed_by="This benchmark")
    assert engine.model.tokenizer is not None
    listings = listings_of(engine.model.tokenizer, arguments.listings, arguments.listing_tokens)
    runs: dict[str, list[Work]] = {SHARED: [], APART: []}
    difference = 0.0
    for turn in range(1 + arguments.repeats):
        compiled = engine.stats().compilations
        (shared, ours), (apart, theirs) = (_answer(engine, listings, shared=name == SHARED) for name in runs)
        difference = max(difference, *(abs(one - other) for one, other in zip(ours, theirs, strict=True)))
        if difference > common.tolerance(arguments):
            raise SystemExit(f"The answers with sharing and without disagree on a probability, by {difference:.2g}.")
        if turn and engine.stats().compilations != compiled:
            raise SystemExit("A program was compiled during a timed round.")
        if turn:
            runs[SHARED].append(shared)
            runs[APART].append(apart)

    figures: dict[str, Any] = {}
    print(
        f"{len(QUESTIONS)} questions on each of {len(listings)} listings of {arguments.listing_tokens} tokens, medians"
    )
    print(f"{'':<16}{'tokens computed':>16}{'seconds':>10}{'range':>18}")
    for name, works in runs.items():
        tokens, seconds = works[0].computed_tokens, [work.seconds for work in works]
        figures[name] = {"computed_tokens": tokens, "seconds": statistics.median(seconds), "runs": seconds}
        print(
            f"{name:<16}{tokens:>16}{figures[name]['seconds']:>10.2f}{f'{min(seconds):.2f} to {max(seconds):.2f}':>18}"
        )
    fewer, faster = (figures[APART][name] / figures[SHARED][name] for name in ("computed_tokens", "seconds"))
    print(f"{'':<16}{fewer:>15.2f}x{faster:>9.2f}x\nThe probabilities differ by at most {difference:.1e}.")
    return figures | {"speed_up": faster, "largest_difference": difference}


def _lend_tokenizer(model: str, folder: str) -> None:
    """With its chat template, and the tokens that end a turn."""
    for path in ModelFiles(model, None).small_files():
        if path.name.startswith(("tokenizer", "chat_template", "generation_config")):
            shutil.copy(path, folder)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=_MEASURES, default=_MEASURES)
    parser.add_argument("--rows", type=int, default=250, help="of the smaller of the two tables, for scaling")
    parser.add_argument("--listings", type=int, default=4, help="for sharing")
    parser.add_argument("--listing-tokens", type=int, default=300)
    parser.add_argument("--tokenizer", default="demo", help="the model that lends its own to a shape's random weights")
    common.add_common_flags(parser)
    parser.set_defaults(model="demo")
    arguments = parser.parse_args(argv)
    if min(arguments.rows, arguments.listings, arguments.listing_tokens, arguments.repeats) < 1:
        parser.error("--rows, --listings, --listing-tokens and --repeats must be at least 1.")

    figures: dict[str, Any] = {}
    with common.model_options(arguments) as options:
        if arguments.model in SHAPES:
            _lend_tokenizer(arguments.tokenizer, options["model"])
        print(f"{arguments.model} on {common.hardware()}", flush=True)
        # Before this process holds a model, as Linux counts a parent's memory in its child's peak.
        if "scaling" in arguments.measures:
            figures["scaling"] = _scaling(options, arguments)
        if "sharing" in arguments.measures:
            figures["sharing"] = _sharing(options, arguments)
    common.write_report(arguments, figures)


if __name__ == "__main__":
    main()

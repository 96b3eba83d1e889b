"""Times many questions on a few listings: with sharing, without, and in other engines on the same weights.

The prompts are random token ids and carry no markers. Without sharing, each has a cache salt of its own.
"""

import shutil
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import Answer
from benchmarks.peers.llama_cpp import open_llama_cpp
from benchmarks.peers.peer import Contender, Group, Peer
from benchmarks.peers.transformers_peer import open_transformers
from benchmarks.shapes import SHAPES, write_checkpoint
from benchmarks.timing import in_turns
from hybridlm import LLM
from hybridlm.models.checkpoint import Checkpoint
from serving.demo import measure_cold
from serving.flags import engine_options

SHARED, APART = "with sharing", "without sharing"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    rng = np.random.default_rng(0)
    groups = [
        Group(listing, rng.integers(*common.TOKEN_IDS, (arguments.questions, arguments.question_tokens)).tolist())
        for listing in rng.integers(*common.TOKEN_IDS, (arguments.listings, arguments.listing_tokens)).tolist()
    ]
    prefilled: dict[str, int] = {}

    def ours(name: str, groups: list[Group], new_tokens: int) -> list[Answer]:
        tokens = [listing + question for listing, questions in groups for question in questions]
        prompts = [
            {"prompt_token_ids": ids, "cache_salt": str(index) if name == APART else None}
            for index, ids in enumerate(tokens)
        ]
        results, prefilled[name], _ = measure_cold(llm, prompts, common.greedy(new_tokens))
        return common.answers_of(results)

    with ExitStack() as stack:
        llm, peers = _open(arguments, stack)
        contenders: dict[str, Contender] = {name: partial(ours, name) for name in (SHARED, APART)}
        contenders |= {name: run for peer in peers for name, run in peer.contenders.items()}
        times = _race(contenders, groups, arguments)

    print(f"{arguments.model} on {common.hardware()}, median of {arguments.repeats}")
    print(f"{'':<34}{'prefill tokens':>16}{'seconds':>10}{'ratio':>9}")
    for name, seconds in times.items():
        print(f"{name:<34}{prefilled.get(name, ''):>16}{seconds:>10.2f}{seconds / times[SHARED]:>8.2f}x")
    figures = {name: {"prefill_tokens": prefilled.get(name), "seconds": seconds} for name, seconds in times.items()}
    common.write_report(arguments, figures, {name: value for peer in peers for name, value in peer.versions.items()})


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--listings", type=int, default=2)
    parser.add_argument("--listing-tokens", type=int, default=400)
    parser.add_argument("--questions", type=int, default=8, help="on each listing")
    parser.add_argument("--question-tokens", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--transformers", metavar="PYTHON", help="compare with the transformers and torch of this one")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="compare with llama.cpp; needs the gguf package")
    common.add_common_flags(parser)
    arguments = parser.parse_args(argv)
    for program in (arguments.transformers, arguments.llama_server):
        if program and not shutil.which(program):
            parser.error(f"{program} is no program.")
        if program and arguments.model == "thin":
            parser.error("The thin model has no weights for another engine to load.")
    return arguments


def _open(arguments: Namespace, stack: ExitStack) -> tuple[LLM, list[Peer]]:
    if not (arguments.transformers or arguments.llama_server):
        return common.open_engine(arguments), []
    options = engine_options(arguments)
    if arguments.model in SHAPES:
        options["model"] = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_checkpoint(arguments.model, folder)
    llm = LLM(**options)
    folder = Checkpoint(options["model"], options.get("revision"), options.get("download_dir")).folder
    peers = []
    if arguments.transformers:
        peers.append(stack.enter_context(open_transformers(arguments.transformers, folder)))
    if arguments.llama_server:
        longest = arguments.listing_tokens + arguments.question_tokens + arguments.new_tokens
        peers.append(stack.enter_context(open_llama_cpp(arguments.llama_server, folder, longest)))
    return llm, peers


def _race(contenders: dict[str, Contender], groups: list[Group], arguments: Namespace) -> dict[str, float]:
    """Two questions check and warm each contender. The timed runs are checked too."""
    new_tokens, tolerance = arguments.new_tokens, common.tolerance(arguments)
    expected = contenders[SHARED](groups, new_tokens)

    def run(name: str, workload: list[Group]) -> float:
        start = time.perf_counter()
        answers = contenders[name](workload, new_tokens)
        elapsed = time.perf_counter() - start
        count = sum(len(group.questions) for group in workload)
        common.check_answers(expected[:count], answers, tolerance, f'"{SHARED}" and "{name}"')
        return elapsed

    for name in contenders:
        run(name, [Group(groups[0].listing, groups[0].questions[:2])])
    return in_turns({name: partial(run, name, groups) for name in contenders}, arguments.repeats)


if __name__ == "__main__":
    main()

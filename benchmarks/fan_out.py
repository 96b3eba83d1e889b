"""Times many questions on a few listings: with sharing, without, and in other engines on the same weights.

The prompts are random token ids and carry no markers. Without sharing, each has a cache salt of its own. Against
llama.cpp's library, it adds an engine with int8 weights, and also times a cold prefill and decode at batch 1.
"""

import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.common import Answer
from benchmarks.peers.llama_cpp import open_llama_cpp
from benchmarks.peers.llama_library import FLOAT32, Q8_0, open_llama_library
from benchmarks.peers.peer import Contender, Group, Peer
from benchmarks.peers.transformers_peer import open_transformers
from benchmarks.race import Referee
from benchmarks.shapes import SHAPES, write_model
from hybridlm import LLM
from hybridlm.loading.model_files import ModelFiles
from serving.cli.demo import measure_cold

SHARED, APART, INT8 = "with sharing", "without sharing", "with sharing, int8"
_RIVALS = ((SHARED, FLOAT32), (INT8, Q8_0))
_INT8_TOLERANCE = 1.0
"""As for Q8_0."""

type Figures = dict[str, dict[str, Any]]
"""By contender."""


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    rng = np.random.default_rng(0)
    groups = [
        Group(listing, rng.integers(*common.TOKEN_IDS, (arguments.questions, arguments.question_tokens)).tolist())
        for listing in rng.integers(*common.TOKEN_IDS, (arguments.listings, arguments.listing_tokens)).tolist()
    ]
    prefilled: dict[str, int] = {}

    def ours(llm: LLM, name: str, groups: list[Group], new_tokens: int) -> list[Answer]:
        tokens = [listing + question for listing, questions in groups for question in questions]
        prompts = [
            {"prompt_token_ids": ids, "cache_salt": str(index) if name == APART else None}
            for index, ids in enumerate(tokens)
        ]
        results, prefilled[name], _ = measure_cold(llm, prompts, common.greedy(new_tokens))
        return common.answers_of(results)

    with ExitStack() as stack:
        engines, peers = _open(arguments, stack)
        contenders: dict[str, Contender] = {name: partial(ours, llm, name) for name, llm in engines.items()}
        contenders |= {name: run for peer in peers for name, run in peer.contenders.items()}
        slow = {APART, *(name for peer in peers for name in peer.slow)}
        repeats = {name: arguments.slow_repeats if name in slow else arguments.repeats for name in contenders}
        rounded = {name: tolerance for peer in peers for name, tolerance in peer.rounded.items()}
        referee = Referee(engines[SHARED], common.tolerance(arguments), rounded | {INT8: _INT8_TOLERANCE})
        figures: Figures = {
            name: {
                "prefill_tokens": prefilled.get(name),
                "seconds": result.seconds,
                "runs": result.runs,
                "largest_difference": result.difference,
            }
            for name, result in referee.race(contenders, repeats, groups, arguments.new_tokens).items()
        }
        _print_fan_out(figures, arguments)
        if arguments.llama_peer:
            rates = _one_sequence(referee, {name: contenders[name] for pair in _RIVALS for name in pair}, arguments)
            figures = {name: figure | rates.get(name, {}) for name, figure in figures.items()}
            _print_rivals(figures, arguments)
    common.write_report(arguments, figures, {name: value for peer in peers for name, value in peer.versions.items()})


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--listings", type=int, default=2)
    parser.add_argument("--listing-tokens", type=int, default=400)
    parser.add_argument("--questions", type=int, default=8, help="on each listing")
    parser.add_argument("--question-tokens", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--slow-repeats", type=int, help="for runs that share or batch nothing; default: --repeats")
    parser.add_argument("--transformers", metavar="PYTHON", help="compare with the transformers and torch of this one")
    parser.add_argument(
        "--llama-peer",
        metavar="PROGRAM",
        help="compare with llama.cpp's library: see benchmarks/peers/build_llama_peer",
    )
    parser.add_argument("--llama-server", metavar="PROGRAM", help="compare with llama.cpp's server, which cannot fork")
    parser.add_argument("--prompt-tokens", type=int, default=512, help="of the cold prefill, with --llama-peer")
    parser.add_argument("--decode-steps", type=int, default=32, help="at batch 1, with --llama-peer")
    common.add_common_flags(parser)
    arguments = parser.parse_args(argv)
    if arguments.slow_repeats is None:
        arguments.slow_repeats = arguments.repeats
    if min(arguments.repeats, arguments.slow_repeats, arguments.prompt_tokens, arguments.decode_steps) < 1:
        parser.error("--repeats, --slow-repeats, --prompt-tokens and --decode-steps must be at least 1.")
    for program in (arguments.transformers, arguments.llama_peer, arguments.llama_server):
        if program and not shutil.which(program):
            parser.error(f"{program} is no program.")
        if program and arguments.model == "thin":
            parser.error("The thin model has no weights for another engine to load.")
    return arguments


def _open(arguments: Namespace, stack: ExitStack) -> tuple[dict[str, LLM], list[Peer]]:
    """Engines by contender. The peers open first, so that a missing one is reported before our programs compile."""
    if not (arguments.transformers or arguments.llama_peer or arguments.llama_server):
        return dict.fromkeys((SHARED, APART), common.open_engine(arguments)), []
    options = common.timed_options(arguments)
    if arguments.model in SHAPES:
        options["model"] = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(arguments.model, folder)
    files = ModelFiles(options["model"], options.get("revision"), options.get("download_dir"))
    files.shards()  # downloads them
    folder, peers = files.folder, []
    own_tokens = arguments.question_tokens + arguments.new_tokens
    if arguments.llama_peer:
        all_tokens = arguments.listings * (arguments.listing_tokens + arguments.questions * own_tokens)
        context = max(all_tokens, arguments.prompt_tokens, arguments.decode_steps + 2)
        sequences = arguments.listings * arguments.questions
        peers.append(stack.enter_context(open_llama_library(arguments.llama_peer, folder, context, sequences)))
    if arguments.transformers:
        peers.append(stack.enter_context(open_transformers(arguments.transformers, folder)))
    if arguments.llama_server:
        longest = arguments.listing_tokens + own_tokens
        peers.append(stack.enter_context(open_llama_cpp(arguments.llama_server, folder, longest)))
    engines = dict.fromkeys((SHARED, APART), LLM(**options))
    if arguments.llama_peer:
        engines[INT8] = LLM(**options | {"quantization": "int8"})
    return engines, peers


def _one_sequence(referee: Referee, contenders: dict[str, Contender], arguments: Namespace) -> Figures:
    """Tokens a second. Decode is what a long answer takes beyond an answer of one token, which is all prefill."""
    repeats = dict.fromkeys(contenders, arguments.repeats)
    prompt, steps = common.random_tokens(arguments.prompt_tokens), arguments.decode_steps
    prefill, first_token, whole = (
        referee.race(contenders, repeats, [Group([], [tokens])], new_tokens)
        for tokens, new_tokens in ((prompt, 1), (prompt[:2], 1), (prompt[:2], 1 + steps))
    )
    return {
        name: {
            "prefill_tokens_per_second": len(prompt) / prefill[name].seconds,
            "decode_tokens_per_second": steps / (whole[name].seconds - first_token[name].seconds),
        }
        for name in contenders
    }


def _print_fan_out(figures: Figures, arguments: Namespace) -> None:
    print(f"{arguments.model} on {common.hardware()}, medians")
    print(f"{'':<34}{'prefill tokens':>16}{'seconds':>10}{'ratio':>9}{'runs':>6}{'range':>16}{'difference':>12}")
    for name, figure in figures.items():
        seconds, runs = figure["seconds"], figure["runs"]
        print(
            f"{name:<34}{figure['prefill_tokens'] or '':>16}{seconds:>10.2f}"
            f"{seconds / figures[SHARED]['seconds']:>8.2f}x{len(runs):>6}"
            f"{f'{min(runs):.1f} to {max(runs):.1f}':>16}{figure['largest_difference']:>12.1e}",
            flush=True,
        )


def _print_rivals(figures: Figures, arguments: Namespace) -> None:
    prefill = f"cold prefill of {arguments.prompt_tokens}, tokens/s"
    print(f"\n{'':<34}{'fan-out, s':>12}{prefill:>32}{'decode at batch 1, tokens/s':>30}")
    for pair in _RIVALS:
        ours, theirs = rows = [
            [figures[name][kind] for kind in ("seconds", "prefill_tokens_per_second", "decode_tokens_per_second")]
            for name in pair
        ]
        for name, row in zip(pair, rows, strict=True):
            print(f"{name:<34}{row[0]:>12.2f}{row[1]:>32.1f}{row[2]:>30.1f}")
        ratios = theirs[0] / ours[0], ours[1] / theirs[1], ours[2] / theirs[2]
        print(f"{'  our speed over theirs':<34}{ratios[0]:>11.2f}x{ratios[1]:>31.2f}x{ratios[2]:>29.2f}x")


if __name__ == "__main__":
    main()

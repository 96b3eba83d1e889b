"""Runs `run-batch` on shuffled questions about listings: what it prefills, and how time and memory grow with the file.

Each file is run in a process of its own, with a warm-up that the time leaves out.
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from benchmarks.common import add_common_flags, hardware, model_options, write_report
from hybridlm.inputs import load_tokenizer
from hybridlm.loading.model_files import DEMO_FOLDER, ModelFiles
from hybridlm.options import Options
from serving.batch import DEFAULT_WINDOW
from serving.batch.job import run_batch

QUESTIONS = 10


def shuffled_prompts(num_listings: int) -> list[str]:
    """Each listing has the sentences of the demo's, in an order of its own."""
    example = json.loads((DEMO_FOLDER / "example.json").read_text())
    rng, sentences = random.Random(0), example["listing"].splitlines(keepends=True)
    listings = ["".join(rng.sample(sentences, len(sentences))) for _ in range(num_listings)]
    prompts = [listing + question for listing in listings for question in rng.sample(example["questions"], QUESTIONS)]
    rng.shuffle(prompts)
    return prompts


def write_input(path: Path, prompts: Iterable[str], max_tokens: int) -> None:
    with path.open("w") as file:
        for index, prompt in enumerate(prompts):
            body = {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """The size of their prefix tree."""
    pairs = pairwise([[], *sorted(prompts)])
    return sum(len(prompt) - sum(takewhile(bool, map(int.__eq__, before, prompt))) for before, prompt in pairs)


def _run(options: dict[str, Any], source: Path, output: Path, window: int) -> dict[str, float]:
    summary = run_batch(Options.from_keywords(options), source, output, window)
    if summary.num_failed:
        raise RuntimeError(f"{summary.num_failed} rows failed.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"prefill_tokens": summary.work.computed_tokens, "seconds": summary.work.seconds, "peak_mib": peak / 2**20}


def _measure(options: dict[str, Any], prompts: list[str], arguments: Namespace, repeats: int) -> dict[str, float]:
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        write_input(source := Path(folder, "in.jsonl"), prompts, arguments.new_tokens)
        for repeat in range(repeats):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                output = Path(folder, f"{repeat}.jsonl")
                runs.append(pool.submit(_run, options, source, output, arguments.window).result())
    return {"lines": len(prompts), **sorted(runs, key=lambda run: run["seconds"])[repeats // 2]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--listings", type=int, default=100, help=f"with {QUESTIONS} questions each, for the ratio")
    parser.add_argument("--lines", type=int, default=3000, help="of the smaller of the two files that are timed")
    parser.add_argument("--new-tokens", type=int, default=4)
    parser.add_argument("--window", type=int, default=DEFAULT_WINDOW)
    add_common_flags(parser)
    parser.set_defaults(model="demo", repeats=1)
    arguments = parser.parse_args(argv)

    with model_options(arguments) as options:
        checked = Options.from_keywords(options)
        folder = ModelFiles(checked.model, checked.revision, checked.download_dir).folder
        tokenizer = load_tokenizer(folder, trust_remote_code=checked.trust_remote_code)
        if tokenizer is None:
            parser.error("The prompts are text, so the model needs a tokenizer.")
        prompts = shuffled_prompts(arguments.listings)
        # This run also fills the compilation cache, so that compiling adds to neither peak.
        sharing = _measure(options, prompts, arguments, 1)
        token_ids = [tokenizer.encode(prompt) for prompt in prompts]
        total, distinct = sum(map(len, token_ids)), distinct_tokens(token_ids)
        small, large = (
            _measure(options, shuffled_prompts(lines // QUESTIONS), arguments, arguments.repeats)
            for lines in (arguments.lines, 10 * arguments.lines)
        )

    prefilled = sharing["prefill_tokens"]
    print(f"{arguments.model} on {hardware()}")
    print(
        f"{arguments.listings} listings x {QUESTIONS} questions, shuffled: {total} prompt tokens, {distinct} distinct, "
        f"{prefilled} prefilled, {prefilled / distinct:.3f} times the distinct"
    )
    columns = ("lines", "prefill_tokens", "seconds", "peak_mib")
    print(f"{'lines':>10}{'prefill tokens':>16}{'seconds':>16}{'peak MiB':>16}")
    for row in (small, large):
        print(f"{row['lines']:>10}{row['prefill_tokens']:>16}{row['seconds']:>16.1f}{row['peak_mib']:>16.0f}")
    ratios = [large[name] / small[name] for name in columns]
    print(f"{ratios[0]:>9.2f}x" + "".join(f"{ratio:>15.2f}x" for ratio in ratios[1:]))
    figures = {"prompt_tokens": total, "distinct_tokens": distinct, "prefill_tokens": prefilled}
    write_report(arguments, {"sharing": figures | {"ratio": prefilled / distinct}, "scaling": [small, large]})


if __name__ == "__main__":
    main()

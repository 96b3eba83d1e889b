"""Times many questions on a few listings, with sharing and without, in one engine.

The prompts are random token ids and carry no markers. Without sharing, each has a cache salt of its own.
"""

import json
import math
import os
import platform
import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.shapes import SHAPES, write_config
from hybridlm import LLM, RequestOutput, SamplingParams
from serving.demo import Measurement, measure_cold
from serving.flags import add_engine_flags, engine_options

_TOKEN_IDS = (20, 250)  # ordinary tokens in any vocabulary


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="0.8B", help=f"{' or '.join(SHAPES)} for random weights, or any model")
    parser.add_argument("--listings", type=int, default=2)
    parser.add_argument("--listing-tokens", type=int, default=400)
    parser.add_argument("--questions", type=int, default=8, help="on each listing")
    parser.add_argument("--question-tokens", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    add_engine_flags(parser)
    arguments = parser.parse_args(argv)

    options = engine_options(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            options |= {"model": write_config(arguments.model, Path(folder)), "load_format": "dummy"}
        llm = LLM(**options)
    report = _run(llm, arguments)

    print(f"{arguments.model} on {report['hardware']}, median of {arguments.repeats}")
    print(f"{'':<18}{'prefill tokens':>16}{'seconds':>10}")
    for name in ("with sharing", "without sharing"):
        print(f"{name:<18}{report[name]['prefill_tokens']:>16}{statistics.median(report[name]['seconds']):>10.2f}")
    print(f"{'ratio':<18}{report['token_ratio']:>15.2f}x{report['speed_up']:>9.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _run(llm: LLM, arguments: Namespace) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    listings = rng.integers(*_TOKEN_IDS, (arguments.listings, arguments.listing_tokens)).tolist()
    shared = [
        {"prompt_token_ids": listing + question}
        for listing in listings
        for question in rng.integers(*_TOKEN_IDS, (arguments.questions, arguments.question_tokens)).tolist()
    ]
    apart = [{**prompt, "cache_salt": str(index)} for index, prompt in enumerate(shared)]
    params = SamplingParams(temperature=0, max_tokens=arguments.new_tokens, ignore_eos=True, logprobs=0)

    in_float32 = getattr(arguments, "dtype", "auto") == "float32" or (
        getattr(arguments, "dtype", "auto") == "auto" and jax.default_backend() == "cpu"
    )
    first, second = (measure_cold(llm, prompts, params).results for prompts in (shared, apart))
    _check_agreement(first, second, tolerance=1e-3 if in_float32 else 0.25)

    runs: dict[str, list[Measurement]] = {"with sharing": [], "without sharing": []}
    for _ in range(arguments.repeats):  # in turns, so that a change in the machine's load meets both
        for prompts, measurements in zip((shared, apart), runs.values(), strict=True):
            measurements.append(measure_cold(llm, prompts, params))
    seconds = [statistics.median(run.seconds for run in measurements) for measurements in runs.values()]
    return {
        "hardware": _hardware(),
        "versions": {"python": platform.python_version(), "jax": version("jax"), "flax": version("flax")},
        "arguments": {name: value for name, value in vars(arguments).items() if name != "json"},
        **{
            name: {"prefill_tokens": measured[0].prefill_tokens, "seconds": [run.seconds for run in measured]}
            for name, measured in runs.items()
        },
        "token_ratio": runs["without sharing"][0].prefill_tokens / runs["with sharing"][0].prefill_tokens,
        "speed_up": seconds[1] / seconds[0],
    }


def _check_agreement(shared: list[RequestOutput], apart: list[RequestOutput], tolerance: float) -> None:
    """Up to the first token that differs. Random weights have near ties, but even there the best values agree."""
    for first, second in zip(shared, apart, strict=True):
        for ours, theirs in zip(first.outputs[0].logprobs or [], second.outputs[0].logprobs or [], strict=True):
            (one,), (other,) = ours.values(), theirs.values()
            if not math.isclose(one.logprob, other.logprob, abs_tol=tolerance):
                raise SystemExit(f"Sharing changed a log-probability from {other.logprob} to {one.logprob}.")
            if ours.keys() != theirs.keys():
                break


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return str(jax.devices()[0].device_kind)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{os.cpu_count()} cores of {name}"


if __name__ == "__main__":
    main()

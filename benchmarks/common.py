"""What the benchmarks share: flags, the engine, the check before timing, and the report."""

import json
import math
import os
import platform
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from benchmarks.shapes import SHAPES, write_config
from hybridlm import LLM, RequestOutput
from hybridlm.runner.device import find_device
from serving.flags import add_engine_flags, engine_options

TOKEN_IDS = (20, 250)  # ordinary tokens in any vocabulary


def add_common_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="0.8B", help=f"{', '.join(SHAPES)} for random weights, or any model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    add_engine_flags(parser)


@contextmanager
def model_options(arguments: Namespace, *, with_tower: bool = False) -> Iterator[dict[str, Any]]:
    """The keywords of `LLM`. A shape's folder lasts as long as the block."""
    options = engine_options(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            write_config(arguments.model, Path(folder), with_tower=with_tower)
            options |= {"model": folder, "load_format": "dummy"}
        yield options


def open_engine(arguments: Namespace, *, with_tower: bool = False, **overrides: Any) -> LLM:
    with model_options(arguments, with_tower=with_tower) as options:
        return LLM(**options | overrides)


def check_agreement(first: list[RequestOutput], second: list[RequestOutput], arguments: Namespace) -> None:
    """Greedy runs, up to the first token that differs. Random weights have near ties, but the best values agree."""
    tolerance = 1e-3 if find_device().dtype(getattr(arguments, "dtype", "auto")) == "float32" else 0.25
    for left, right in zip(first, second, strict=True):
        for ours, theirs in zip(left.outputs[0].logprobs or [], right.outputs[0].logprobs or [], strict=True):
            (one,), (other,) = ours.values(), theirs.values()
            if not math.isclose(one.logprob, other.logprob, abs_tol=tolerance):
                raise SystemExit(f"The two runs disagree on a log-probability: {one.logprob} and {other.logprob}.")
            if ours.keys() != theirs.keys():
                break


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return str(jax.devices()[0].device_kind)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{os.cpu_count()} cores of {name}"


def write_report(arguments: Namespace, figures: dict[str, Any]) -> None:
    if arguments.json:
        report = {
            "hardware": hardware(),
            "versions": {"python": platform.python_version(), "jax": version("jax"), "flax": version("flax")},
            "arguments": {name: value for name, value in vars(arguments).items() if name != "json"},
            "figures": figures,
        }
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")

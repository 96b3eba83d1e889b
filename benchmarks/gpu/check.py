"""Runs the numeric tests on an NVIDIA GPU, then prints each speed figure beside its targets."""

import shutil
import subprocess
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.common import hardware, write_report
from benchmarks.gpu import bandwidth, checkpoints, replay, scan, sharing, tree
from benchmarks.gpu.bench import Bench, add_toy_flag, open_bench
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row, format_header, format_row
from benchmarks.shapes import SHAPES

MEASURES = ("scan", "checkpoints", "tree", "bandwidth", "replay", "sharing")
_ROOT = Path(__file__).resolve().parents[2]
_NUMERIC_TESTS = ("tests/kernels", "tests/engine/test_parity.py")
_TEST_PROCESSES = 8


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    bench, start = open_bench(toy=arguments.toy), time.perf_counter()
    if arguments.tests:
        _run_tests(arguments.tests, in_parallel=not bench.is_toy)

    judged = not bench.is_toy and "H100" in hardware()
    print("Toy sizes in the interpreter: the times mean nothing." if bench.is_toy else f"On {hardware()}.")
    print(f"The targets are for an H100.\n\n{format_header()}", flush=True)
    figures: dict[str, Any] = {}
    failures = {}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name, measure in _measures(bench, arguments).items():
        figures[name] = []
        try:
            for row in measure():
                print(format_row(row, judged=judged), flush=True)
                figures[name].append(row._asdict() | {"verdict": row.verdict() if judged else None})
        except Exception as error:  # minutes of other measures should not be lost to one
            traceback.print_exc()
            failures[name] = f"{type(error).__name__}: {error}"
        # After each, so that a run which is cut off keeps what it has.
        write_report(arguments, {"rows": figures, "failures": failures, "seconds": time.perf_counter() - start})

    print(f"\nThis took {time.perf_counter() - start:.0f} s. The figures are in {arguments.json}.")
    if failures:
        raise SystemExit("\n".join(f"The measure `{name}` failed. {reason}" for name, reason in failures.items()))


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add_toy_flag(parser)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--tests", nargs="*", default=_NUMERIC_TESTS, help="for pytest; give none to run none")
    parser.add_argument("--model", choices=SHAPES, default="4B", help="the shape of the whole model")
    parser.add_argument("--step-tokens", type=int, help="most tokens in a step; default: 8192, as in the engine")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has flash-linear-attention")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if not shutil.which(arguments.peer_python):
        parser.error(f"--peer-python: {arguments.peer_python} is not a program")
    if arguments.step_tokens is not None and arguments.step_tokens < Bench().batch:
        parser.error(f"--step-tokens must be at least the batch of {Bench().batch}")
    return arguments


def _run_tests(tests: Sequence[str], *, in_parallel: bool) -> None:
    """Their time goes into compiling, which processes can share."""
    workers = ["-n", "auto", f"--maxprocesses={_TEST_PROCESSES}"] if in_parallel and find_spec("xdist") else []
    if subprocess.run([sys.executable, "-m", "pytest", "-q", *workers, *tests], cwd=_ROOT).returncode:
        raise SystemExit("The numeric tests did not pass, so nothing was timed.")


def _measures(bench: Bench, arguments: Namespace) -> dict[str, Callable[[], Iterator[Row]]]:
    """The kernels come first, while the card is empty."""
    engines = Engines(bench, arguments.model, arguments.step_tokens)
    measures = {
        "scan": lambda: scan.measure(bench, arguments.peer_python),
        "checkpoints": lambda: checkpoints.measure(bench),
        "tree": lambda: tree.measure(bench),
        "bandwidth": lambda: bandwidth.measure(bench),
        "replay": lambda: replay.measure(bench, engines),
        "sharing": lambda: sharing.measure(bench, engines),
    }
    return {name: measure for name, measure in measures.items() if name in arguments.measures}


if __name__ == "__main__":
    main()

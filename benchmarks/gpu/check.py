"""Checks that the engine starts and is right on an NVIDIA GPU, then prints each speed figure beside its targets.

Every row is saved at once, and the same command goes on where it stopped.
"""

import math
import shutil
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.gpu.child import Child, Failed
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.parts import FIRST_STAGE, Machine, Part
from benchmarks.gpu.rows import format_header, format_row

# This process imports no JAX, so that it starts at once, holds none of the card, and cannot hang with it.
MEASURES = (
    *("start", "background", "agreement", "parity", "sizing", "steps", "narrow", "shared-prefix", "sampling"),
    *("speculation", "scan", "bandwidth", "experts", "vision", "host-tier", "checkpoints", "tree", "sharing"),
    *("replay", "sizing-experts"),
)
MODELS = ("0.8B", "4B", "9B")
LEAST_STEP_TOKENS = 256
_NUMERIC_TESTS = ("tests/kernels", "tests/engine/test_parity.py")
_CLOSING_SECONDS = 5
"""Of `--seconds`, what is kept for ending the measuring process."""
_FREEING_SECONDS = 60


def main(argv: Sequence[str] | None = None, catalogue: str = "benchmarks.gpu.catalogue") -> None:
    start, arguments = time.monotonic(), parse(argv)
    try:
        journal = Journal(arguments)
    except OSError as reason:
        raise SystemExit(f"Cannot use {arguments.json}: {reason}") from None
    with closing(_Run(arguments, catalogue, journal, start)) as run:
        parts = run.open()
        while part := _next(parts, journal):
            if not run.measure(part):
                break

    print(f"\nThis took {time.monotonic() - start:.0f} s. The figures are in {arguments.json}.")
    if left := [part.name for part in parts if not journal.is_finished(part)]:
        print(f"The time is up. Run the same command again for: {', '.join(left)}.")
    else:
        print("Nothing is left to measure. To measure everything again, pass --fresh.")
    if failures := [f"The measure `{part.name}` failed. {error}" for part in parts if (error := journal.error(part))]:
        raise SystemExit("\n".join([*failures, "To run the failed ones again, pass --retry."]))


def _next(parts: list[Part], journal: Journal) -> Part | None:
    """The first that is open, with two exceptions, so that one fault cannot use up every run.

    A part that was cut off twice waits for all others. The rest of its stage, or of one with a part that hung, may
    well hang on the same engine, and so waits for all but the long parts.
    """

    def cuts(part: Part) -> int:
        return 0 if journal.is_finished(part) or journal.tries(part) < 2 else journal.tries(part)

    troubled = {part.stage for part in parts if cuts(part) or journal.has_hung(part)}
    open_parts = (part for part in parts if not journal.is_finished(part))
    return min(open_parts, key=lambda part: (cuts(part), part.stage in troubled or part.long), default=None)


class _Run:
    """Has at most one measuring process at a time, and ends it in time."""

    def __init__(self, arguments: Namespace, catalogue: str, journal: Journal, start: float) -> None:
        self._arguments, self._catalogue, self._journal = arguments, catalogue, journal
        seconds = arguments.seconds or math.inf
        closing_seconds = min(_CLOSING_SECONDS, seconds / 5)
        self._stop_at, self._closed_at = start + seconds - closing_seconds, start + seconds - closing_seconds / 2
        self._child: Child | None = None
        self._judged = False

    def open(self) -> list[Part]:
        """Print what earlier runs have saved, and return the parts that the flags choose."""
        arguments, journal = self._arguments, self._journal
        try:
            machine, parts = self._start(FIRST_STAGE)
        except Failed as reason:
            raise SystemExit(str(reason)) from None
        except TimeoutError:
            raise SystemExit("JAX did not start in time, so nothing was measured. Allow more seconds.") from None
        journal.open(machine)
        self._judged = not arguments.toy and "H100" in machine.hardware
        print("Toy sizes in the interpreter: the times mean nothing." if arguments.toy else f"On {machine.hardware}.")
        print(f"The targets are for an H100.\n\n{format_header()}", flush=True)
        parts = [part for part in parts if part.measure in (*arguments.measures, "tests")]
        for part in parts:
            if arguments.retry and journal.error(part):
                journal.reopen(part)
        if saved := [row for part in parts if journal.is_finished(part) for row in journal.rows(part)]:
            print(*(format_row(row, judged=self._judged) for row in saved), sep="\n")
            print("The rows above are from earlier runs.\n", flush=True)
        return parts

    def measure(self, part: Part) -> bool:
        """False if the time is up."""
        began, limit = time.monotonic(), self._arguments.row_seconds * (1 + part.long)
        state, error = "done", None
        if began >= self._stop_at:
            return False
        try:
            if self._child is None or self._child.stage != part.stage:
                self._start(part.stage)
            assert self._child is not None
            self._journal.begin(part)
            for index, row in enumerate(self._child.run(part, self._within(limit))):
                self._journal.add(part, index, row, row.verdict() if self._judged else None)
                print(format_row(row, judged=self._judged), flush=True)
        except Failed as reason:
            state, error = "failed", str(reason)
        except TimeoutError:
            if time.monotonic() >= self._stop_at:
                return False
            state, error = "hung", f"It did not end within {limit:g} s. To allow more, raise --row-seconds."
        self._journal.end(part, state, time.monotonic() - began, error)
        if error is not None:
            print(f"{part.name}: FAILED\n    {error}", flush=True)
            self.close()  # an error on the card spoils all that the process does later
        return True

    def close(self) -> None:
        if self._child is not None:
            child, self._child = self._child, None
            child.close(min(self._closed_at, time.monotonic() + _FREEING_SECONDS))

    def _start(self, stage: str) -> tuple[Machine, list[Part]]:
        self.close()
        self._child = Child(self._catalogue, self._arguments, stage)
        return self._child.greeting(self._within(max(self._arguments.row_seconds, _FREEING_SECONDS)))

    def _within(self, seconds: float) -> float:
        return min(self._stop_at, time.monotonic() + seconds)


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, help="end within this time; the same command then goes on from there")
    add("--json", type=Path, default=Path("build/gpu-check.json"), help="default: %(default)s")
    add("--fresh", action="store_true", help="move the saved figures aside, and measure everything again")
    add("--retry", action="store_true", help="run the measures that failed again")
    add("--row-seconds", type=float, default=300, help="a row that takes longer has failed; default: %(default)s")
    add("--toy", action="store_true", help="toy sizes through the interpreter; the times mean nothing")
    add("--measures", nargs="+", choices=MEASURES)
    add("--tests", nargs="*", help="for pytest, in place of the usual ones and of `parity`; give none to run none")
    add("--model", choices=MODELS, default="4B", help="the shape of the whole model")
    add("--step-tokens", type=int, help="most tokens in a step; default: 8192, as in the engine")
    add("--peer-python", default=sys.executable, help="the Python that has flash-linear-attention")
    arguments = parser.parse_args(argv)
    if arguments.measures is None:
        arguments.measures = [name for name in MEASURES if name != "parity" or arguments.tests is None]
    if arguments.tests is None:
        arguments.tests = _NUMERIC_TESTS
    for flag, seconds in (("--seconds", arguments.seconds), ("--row-seconds", arguments.row_seconds)):
        if seconds is not None and not 0 < seconds <= 10**6:
            parser.error(f"{flag} must be above 0 and at most 1000000")
    if not shutil.which(arguments.peer_python):
        parser.error(f"--peer-python: {arguments.peer_python} is not a program")
    if arguments.step_tokens is not None and arguments.step_tokens < LEAST_STEP_TOKENS:
        parser.error(f"--step-tokens must be at least the batch of {LEAST_STEP_TOKENS}")
    return arguments


if __name__ == "__main__":
    main()

"""The project's own numeric tests, a file at a time. On a GPU they run the compiled kernels."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.child import ROOT
from benchmarks.gpu.rows import Row

# Both recurrences, ReplaySSM and experts, in float32 and in bfloat16.
_PARITY = ("tests/engine/test_parity.py", "-k", "pallas and (test_whole or test_bfloat16)")
_PROCESSES = 8
_NONE_SELECTED = 5
"""The status of pytest for a file whose tests are all marked slow."""


def split(targets: Sequence[str]) -> dict[str, list[str]]:
    """Arguments for pytest, by a name for each run. A folder is cut into its files, unless options come with it."""
    if any(target.startswith("-") for target in targets):
        return {" ".join(targets): list(targets)}
    runs = {}
    for target in targets:
        files = [str(Path(target, path.relative_to(ROOT / target))) for path in (ROOT / target).rglob("test_*.py")]
        for name in sorted(files) or [target]:
            runs[name] = [name]
    return runs


def measure_parity(bench: Bench) -> Iterator[Row]:
    row = _run(bench, "Pallas against transformers' recorded outputs", _PARITY)
    if not row.value:
        raise Disagreement("No test ran.")
    yield row


def measure(bench: Bench, name: str, arguments: Sequence[str]) -> Iterator[Row]:
    yield _run(bench, name, arguments)


def _run(bench: Bench, name: str, arguments: Sequence[str]) -> Row:
    """Their time goes into compiling, which processes can share."""
    workers = ["-n", "auto", f"--maxprocesses={_PROCESSES}"] if not bench.is_toy and find_spec("xdist") else []
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record.xml")
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={record}", *workers, *arguments]
        status = subprocess.run(command, cwd=ROOT).returncode
        cases = list(ElementTree.parse(record).iter("testcase")) if record.exists() else []
    if status not in (0, _NONE_SELECTED):
        failed = [case.get("name", "") for case in cases if {"failure", "error"} & {child.tag for child in case}]
        which = f"{len(failed)} of {len(cases)} tests failed, first {failed[0]}" if failed else "No test failed"
        raise Disagreement(f"{which}, and pytest ended with status {status}.")
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - skipped
    details = {"passed": float(passed), "skipped": skipped}
    return Row(f"{name}, tests passed", passed, "", None, None, f"none failed, and {skipped} were skipped", details)

"""The check's JSON file: the figures so far, what they were measured under, and how far each part has come."""

import hashlib
import json
import os
import tempfile
import time
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu.child import ROOT
from benchmarks.gpu.parts import Machine, Part
from benchmarks.gpu.rows import Row

_FORMAT = "hybridlm gpu-check 1"
_SETTINGS = ("toy", "model", "step_tokens", "peer_python")
"""The flags that change a figure. The others only choose what runs, and for how long."""
_SOURCES = ("benchmarks", "hybridlm", "pallas_kernels", "serving", "tests")
_VARIABLES = ("JAX_", "XLA_")


class Journal:
    """Every change is on disk when its method returns."""

    def __init__(self, arguments: Namespace) -> None:
        """Refuses a file that this command did not write, before any time is spent."""
        self._arguments, self._path = arguments, arguments.json.resolve()
        self._report = _read(self._path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path.parent).close()  # raises if nothing could be saved
        self._saved_at = time.monotonic()

    def open(self, machine: Machine) -> None:
        """Go on with the file if it was measured under the same conditions. If not, move it aside and say so."""
        conditions = {
            "hardware": machine.hardware,
            "versions": machine.versions,
            "settings": {name: getattr(self._arguments, name) for name in _SETTINGS},
            "environment": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
            "source": source_digest(ROOT),
        }
        changed = [name for name, value in conditions.items() if self._report.get(name) != value]
        if self._report and (changed or self._arguments.fresh):
            names = (self._path.with_stem(f"{self._path.stem}.{number}") for number in count(1))
            aside = self._path.rename(next(name for name in names if not os.path.lexists(name)))
            reason = "as --fresh asks" if self._arguments.fresh else f"after a change of {', '.join(changed)}"
            print(f"Starting afresh, {reason}. The earlier figures are now in {aside}.")
            self._report = {}
        figures = {"rows": {}, "failures": {}, "seconds": 0.0}
        self._report = self._report or {"format": _FORMAT, **conditions, "figures": figures, "parts": {}}
        self._report["arguments"] = {name: value for name, value in vars(self._arguments).items() if name != "json"}
        self._save()

    def is_finished(self, part: Part) -> bool:
        return bool(self._entry(part)["state"] != "open")

    def has_hung(self, part: Part) -> bool:
        return bool(self._entry(part)["state"] == "hung")

    def tries(self, part: Part) -> int:
        return int(self._entry(part)["tries"])

    def error(self, part: Part) -> str | None:
        return self._entry(part).get("error")

    def rows(self, part: Part) -> list[Row]:
        saved = self._report["figures"]["rows"].get(part.measure, [])
        return [Row(*(row[name] for name in Row._fields)) for row in saved if row["part"] == part.name]

    def reopen(self, part: Part) -> None:
        self._set(part, state="open", tries=0)

    def begin(self, part: Part) -> None:
        """The try is counted now, as this process too may be killed before it ends."""
        self._report["figures"]["rows"].setdefault(part.measure, [])
        self._set(part, state="open", tries=self.tries(part) + 1)

    def add(self, part: Part, index: int, row: Row, verdict: str | None) -> None:
        """It takes the place of the row that an earlier try of the part gave at this index."""
        rows = self._report["figures"]["rows"][part.measure]
        places = [place for place, each in enumerate(rows) if each["part"] == part.name]
        place = places[index] if index < len(places) else len(rows)
        rows[place : place + 1] = [row._asdict() | {"verdict": verdict, "part": part.name}]
        self._save()

    def end(self, part: Part, state: str, seconds: float, error: str | None) -> None:
        """`state` is "done", or with an error "failed" or "hung"."""
        self._set(part, state=state, tries=self.tries(part), seconds=seconds, error=error)

    def _entry(self, part: Part) -> dict[str, Any]:
        return dict(self._report["parts"].get(part.name, {"state": "open", "tries": 0}))

    def _set(self, part: Part, **entry: Any) -> None:
        self._report["parts"][part.name] = {"measure": part.measure, **entry}
        failed = (each for each in self._report["parts"].values() if each.get("error"))
        self._report["figures"]["failures"] = {each["measure"]: each["error"] for each in failed}
        self._save()

    def _save(self) -> None:
        before, self._saved_at = self._saved_at, time.monotonic()
        self._report["figures"]["seconds"] += self._saved_at - before
        draft = self._path.with_name(f".{self._path.name}.partial")
        with draft.open("w") as file:
            print(json.dumps(self._report, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(self._path)


def source_digest(root: Path) -> str:
    """Of the code and the tile table. The machine with the card may have a copy of the tree without git."""
    paths = [path for folder in _SOURCES for path in (root / folder).rglob("*.py")]
    digest = hashlib.sha256()
    for path in sorted([*paths, *(root / "pallas_kernels").glob("*.json")]):
        digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> dict[str, Any]:
    """Empty if there is no file, or an empty one."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return {}
    try:
        report = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        report = {}
    match report:
        # A report without a format is from a release whose check could not go on. It is moved aside.
        case {"figures": {"rows": dict(), "failures": dict(), "seconds": float()}, "hardware": str()}:
            return dict(report) if report.get("format") == _FORMAT else {"hardware": report["hardware"]}
    raise SystemExit(f"{path} is not a report of this command, so it is left alone. Name another file with --json.")

"""The rows of the output, and how a job tells its own from any others."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from hybridlm.engine import summarize
from serving.batch.input import BadLine
from serving.jobs.journal import Journal
from serving.jobs.settings import job_id

VERSION = 2
STAMP_KEY = "hybridlm"
_MAX_MESSAGE = 2000


@dataclass(frozen=True)
class Stamp:
    """What ties a row to its job. With it, the output alone says how far the job has come."""

    input: str
    settings: dict[str, Any]
    """The model, and those deciding options that are not at their default."""
    version: int = VERSION
    """A job keeps the version that it began with, as that says what its lines mean."""

    @property
    def has_first_defaults(self) -> bool:
        """Whether `generation_config.json` is ignored whatever the option says, and -1 is a seed like any other."""
        return self.version == 1

    def in_version_1(self) -> Self:
        settings = {name: value for name, value in self.settings.items() if name != "generation_config"}
        return replace(self, settings=settings, version=1)

    def continuing(self, first_row: Any) -> Self:
        """The stamp for an output that begins with this row."""
        match first_row:
            case {"hybridlm": {"version": 1}}:
                return self.in_version_1()
        return self

    @cached_property
    def job(self) -> str:
        return job_id(self.input, self.settings)

    def line_of(self, row: Any) -> int:
        """The line that a row of this job answers. For any other row, a ValueError that completes "The row ..."."""
        stamp = row.get(STAMP_KEY) if isinstance(row, dict) else None
        match stamp:
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"has format version {version}, and this release of hybridlm reads up to {VERSION}")
            case {"version": 1 | 2 as version, "line": int(number), "input": str(digest), "settings": dict(settings)}:
                if digest != self.input:
                    raise ValueError("answers another input, or this one before it was edited")
                if version != self.version:
                    raise ValueError(f"has format version {version}, and the rows before it have {self.version}")
                if settings != self.settings:
                    raise ValueError(f"was made with {json.dumps(settings)}, not {json.dumps(self.settings)}")
                return number
        raise ValueError("is damaged, or was not written by run-batch")


def row_start(stamp: Stamp) -> bytes:
    """How every row of a job begins."""
    return json.dumps({"id": f"batch_req_{stamp.job}_"}).removesuffix('"}').encode()


def request_id(stamp: Stamp, number: int) -> str:
    return f"{stamp.job}_{number}"


def answer_row(stamp: Stamp, number: int, custom_id: str | None, body: dict[str, Any]) -> dict[str, Any]:
    response = {"status_code": 200, "request_id": f"req_{request_id(stamp, number)}", "body": body}
    return _row(stamp, number, custom_id, response, None)


def error_row(stamp: Stamp, number: int, custom_id: str | None, error: Exception) -> dict[str, Any]:
    code = error.code if isinstance(error, BadLine) else "invalid_request"
    message = str(error)[:_MAX_MESSAGE] if isinstance(error, ValueError) else summarize(error)
    message = message.encode(errors="backslashreplace").decode()  # strict JSON parsers refuse a lone surrogate
    return _row(stamp, number, custom_id, None, {"code": code, "message": f"Line {number}: {message}", "line": number})


def _row(stamp: Stamp, number: int, custom_id: str | None, response: object, error: object) -> dict[str, Any]:
    return {
        "id": f"batch_req_{request_id(stamp, number)}",
        "custom_id": custom_id,
        "response": response,
        "error": error,
        STAMP_KEY: {"version": stamp.version, "line": number, "input": stamp.input, "settings": stamp.settings},
    }


class OutputFile:
    """The output is the job's journal."""

    def __init__(self, journal: Journal) -> None:
        self.path = journal.path
        self.num_failed = 0
        self.sync = journal.sync
        self._journal = journal

    @property
    def num_rows(self) -> int:
        return self._journal.num_rows

    def resume(self, stamp: Stamp, cross_off: Callable[[int], bool]) -> Stamp:
        """Crosses off the lines that have their row, and returns the stamp for the rest."""

        def take_over(row: Any) -> None:
            nonlocal stamp
            stamp = stamp if self.num_rows else stamp.continuing(row)
            if not cross_off(line := stamp.line_of(row)):
                raise ValueError(f"is one too many for line {line} of the input")
            self.num_failed += row.get("error") is not None

        def row_starts() -> list[bytes]:
            return [row_start(stamp)] if self.num_rows else [row_start(stamp), row_start(stamp.in_version_1())]

        self._journal.resume(take_over, row_starts)
        return stamp

    def write(self, row: dict[str, Any]) -> None:
        self._journal.write(row)
        self.num_failed += row["error"] is not None

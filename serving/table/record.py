"""A job's journal, beside its output: what the job is, the rows that it has answered, and the tables that it wrote.

docs/ask.md describes the format. Changing it takes a new VERSION, and the old one must still resume.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from hybridlm.engine import Options
from serving.jobs.journal import Journal, open_journal, reporting_write_errors
from serving.jobs.settings import deciding_settings, job_id
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire

FORMAT = "hybridlm ask"
VERSION = 1


class Identity(NamedTuple):
    """What decides a job's answers. Where its files lie, and whether it runs on Ray, do not."""

    table: str
    questions: str
    input_template: list[list[str | None]] | None
    image_column: str | None
    settings: dict[str, Any]

    @classmethod
    def of(cls, table: str, questions: list[dict[str, Any]], questionnaire: Questionnaire, options: Options) -> Self:
        # The order of keys means nothing, except in a schema, whose properties are written in theirs.
        ordered = [question | {"schema": json.dumps(question.get("schema"))} for question in questions]
        reader = questionnaire.reader
        template = None if reader.template is None else [list(piece) for piece in reader.template]
        return cls(table, job_id(ordered), template, reader.image_column, deciding_settings(options))

    def difference(self, header: Mapping[str, Any]) -> str | None:
        """Completes "The job began with ..."."""
        others = {
            "table": "another table, or with this one before it was edited",
            "questions": "other questions",
            "input_template": "another --input-template" if header.get("input_template") else "no --input-template",
            "image_column": "another --image-column" if header.get("image_column") else "no --image-column",
            "settings": f"the model and options {json.dumps(header.get('settings'))}, not {json.dumps(self.settings)}",
        }
        return (
            ", and with ".join(others[key] for key, ours in self._asdict().items() if header.get(key) != ours) or None
        )


class Record:
    """The output is replaced only while it is empty or is, byte for byte, a table that this job wrote."""

    def __init__(self, journal: Journal, output: Path, identity: Identity, columns: Mapping[str, type]) -> None:
        self.path = journal.path
        self._journal, self._output, self._identity, self._columns = journal, output, identity, columns
        self._written: set[str] = set()  # the digests of the job's tables
        self._latest: str | None = None  # that of the table which has all the rows so far

    def resume(self, take_over: Callable[[Answered], bool]) -> None:
        """`take_over` returns False for a row that the table lacks, or that has its answers already."""
        self._journal.resume(lambda line: self._read(line, take_over), self._line_starts)

    def add(self, answered: Answered) -> None:
        *answers, error = answered.values
        tokens = [answered.computed_tokens, answered.saved_tokens, answered.generated_tokens]
        self._write({"row": answered.number, "answers": answers, "error": error, "tokens": tokens})
        self._latest = None

    def check_output(self) -> bool:
        """Whether the output has all the rows so far. Raises ValueError if it must not be replaced."""
        output = self._output
        with reporting_write_errors(output):
            if output.exists() and not output.is_file():
                raise ValueError(f"The output must be a regular file, and {output} is not.")
            if not output.exists() or not output.stat().st_size:
                return False
            digest = _digest(output)
        if digest in self._written:
            return digest == self._latest
        if self._written:
            raise ValueError(
                f"{output} is left as it is, because it has changed since this job wrote it. "
                "If you move it away, the same command writes the table again from the journal."
            )
        raise ValueError(
            f"{output} is left as it is, because no journal beside it says that this job wrote it. "
            "Choose another output, or move that file away."
        )

    def publish(self, write: Callable[[Path], None]) -> None:
        """Has `write` make the table under another name, and then moves it into place.

        Its digest is on the disk before it moves, so no kill can leave an output that the journal does not know.
        """
        # The journal's lock covers this name too. The next run replaces what a kill leaves under it.
        partial = self._output.with_name(f".hybridlm-{job_id(self._output.name)}.partial")
        self._journal.sync()
        try:
            with reporting_write_errors(self._output):
                partial.unlink(missing_ok=True)
                write(partial)
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                digest = _digest(partial)
                self.check_output()  # the job may have run for hours since the last look
                self._write({"output": digest})
                self._journal.sync()
                partial.replace(self._output)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _write(self, line: dict[str, Any]) -> None:
        """The header waits for the first line, so a job that cannot start claims nothing."""
        if not self._journal.num_rows:
            self._journal.write({"format": FORMAT, "version": VERSION, **self._identity._asdict()})
        self._journal.write(line)

    def _line_starts(self) -> list[bytes]:
        return [b'{"row": ', b'{"output": '] if self._journal.num_rows else [f'{{"format": "{FORMAT}"'.encode()]

    def _read(self, line: Any, take_over: Callable[[Answered], bool]) -> None:
        match bool(self._journal.num_rows), line:
            case False, {"format": name, "version": int(version)} if name == FORMAT:
                if version != VERSION:
                    raise ValueError(f"has format version {version}, and this release of hybridlm reads {VERSION}")
                if difference := self._identity.difference(line):
                    raise ValueError(f"says that the job began with {difference}")
            case True, {"output": str(digest)}:
                self._written.add(digest)
                self._latest = digest
            case True, {"row": int(row), "answers": [*answers], "error": error, "tokens": [int(), int(), int()]} if (
                self._fits(values := [*answers, error])
            ):
                if not take_over(Answered(row, values, *line["tokens"])):
                    raise ValueError(f"is one too many for row {row} of the table")
                self._latest = None
            case _:
                raise ValueError("is damaged, or was not written by hybridlm ask")

    def _fits(self, values: list[Any]) -> bool:
        return len(values) == len(self._columns) and all(
            value is None or type(value) is kind or (kind is float and type(value) is int)  # jq writes 1.0 as 1
            for value, kind in zip(values, self._columns.values(), strict=True)
        )


@contextmanager
def open_record(output: Path, identity: Identity, columns: Mapping[str, type]) -> Iterator[Record]:
    """A link is followed, so that one table has one journal and one lock."""
    output = Path(os.path.realpath(output)) if os.path.islink(output) else output
    with open_journal(output.with_name(f"{output.name}.journal")) as journal:
        try:
            yield Record(journal, output, identity, columns)
        finally:
            with suppress(OSError):
                if not journal.path.stat().st_size:
                    journal.path.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

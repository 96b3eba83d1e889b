"""Reads a table of any format as rows of text, any number of times."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from serving.table.formats.delimited import Delimited
from serving.table.formats.json_lines import JsonLines
from serving.table.formats.source import Record, Source
from serving.table.formats.values import cell_text

__all__ = ["Row", "Table", "cell_text", "format_of", "open_table"]


class Row(NamedTuple):
    number: int  # 1, 2, 3 ... over the data rows, without gaps. Empty rows do not count
    line: int  # where a user finds it in the file
    cells: dict[str, str]  # every column as text; "" if empty or null
    fault: str | None  # why the row cannot be asked about. It also holds what `cells` has no place for


class Table:
    """A file that has been read through once, and found to be a table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_the_file():
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("a table must be one regular file, not a folder or a pipe.")
            self._version = _version(status)
        with self._opened() as file:
            self.source = _source(file, path)
        self.columns = self.source.columns
        self.notes = [f"{path}: {note}" for note in self.source.notes]

    def rows(self) -> Iterator[Row]:
        for number, record in enumerate(self.records(), 1):
            cells = dict(zip(self.columns, map(cell_text, record.values), strict=True))
            yield Row(number, record.line, cells, record.fault)

    def records(self) -> Iterator[Record]:
        return self.scan(self.source.records)

    def scan[Item](self, read: Callable[[BinaryIO], Iterator[Item]]) -> Iterator[Item]:
        """One pass over the file. No item comes from a file that has changed since it was first read."""
        with self._opened() as file:
            for item in read(file):
                self._check_unchanged(file)
                yield item

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._naming_the_file(), self.path.open("rb") as file:
            try:
                yield file
            except ValueError:
                self._check_unchanged(file)  # if it has changed, that is the cause
                raise
            self._check_unchanged(file)

    def _check_unchanged(self, file: BinaryIO) -> None:
        if _version(os.fstat(file.fileno())) != self._version:
            raise ValueError("it changed while it was in use. Run the command again once nothing writes to it.")

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ValueError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        except ValueError as error:
            raise ValueError(f"Cannot read {self.path}: {error}") from None


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Raises a ValueError that names the cause if the file is not a table."""
    yield Table(path)


def format_of(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    return {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "xlsm": "xlsx"}.get(suffix, suffix)


def _source(file: BinaryIO, path: Path) -> Source:
    # pyarrow and openpyxl take time and memory to import, which a job on text files is spared.
    match format_of(path):
        case "csv":
            return Delimited(file, ",")
        case "tsv" | "txt":
            return Delimited(file, "\t")
        case "jsonl" | "json":
            return JsonLines(file)
        case "parquet":
            from serving.table.formats.parquet import Parquet

            return Parquet(file)
        case "xlsx":
            from serving.table.formats.workbook import Workbook

            return Workbook(file)
    raise ValueError(
        "its name must end in .csv, .tsv, .jsonl, .parquet or .xlsx. Unpack it, or save it as one of these."
    )


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

"""What the readers of all formats have in common."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol


class Record(NamedTuple):
    """A row with its values as the format holds them."""

    line: int
    values: Sequence[object]  # one for each column
    fault: str | None = None  # includes whatever the row held that `values` has no place for
    json: str | None = None  # the object as a JSON Lines file spells it


class Source(Protocol):
    """A reader. Its constructor goes through the whole file, so that a refusal comes before any work.

    It is given open files, never a name, which a library might take for a URL or a pattern. The messages of its
    ValueErrors and its notes leave the file's name out.
    """

    columns: list[str]
    notes: list[str]

    def records(self, file: BinaryIO) -> Iterator[Record]: ...


class Faults:
    """Counts faulty rows. Where they are most of the rows, the file has been misunderstood."""

    def __init__(self) -> None:
        self.rows = 0
        self.count = 0
        self.first: Record | None = None

    def add(self, record: Record) -> None:
        self.rows += 1
        if record.fault:
            self.count += 1
            self.first = self.first or record

    @property
    def prevail(self) -> bool:
        return 2 * self.count > self.rows

    def describe(self) -> str:
        assert self.first and self.first.fault
        return f"{self.count:,} of {self.rows:,} rows cannot be read. The first: {shorten(self.first.fault, 240)}"


def shorten(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[:length] + "..."


def encoding_of(file: BinaryIO) -> str:
    """UTF-8, unless the first bytes say otherwise. JSON's rule fits any text that starts with a mark or with ASCII."""
    return json.detect_encoding(os.pread(file.fileno(), 4, 0))


def text_lines(file: BinaryIO, newline: str | None) -> Iterator[str]:
    """The lines of a file from its start, with their ends and without a byte-order mark."""
    encoding = encoding_of(file)
    with open(file.fileno(), encoding=encoding, errors="surrogateescape", newline=newline, closefd=False) as text:
        text.seek(0)
        for number, line in enumerate(text, 1):
            if not is_unicode(line) or (number == 1 and "\0" in line):
                raise ValueError(
                    f"line {number} is not UTF-8 text. The file may be in Windows-1252, or not text at all. "
                    'Save it as UTF-8 ("CSV UTF-8" in Excel).'
                )
            yield line


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

"""Writes a table again, in any format but xlsx, with columns added."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from serving.table.formats.delimited import Delimited, Dialect
from serving.table.formats.values import cell_text, json_text
from serving.table.reading import Table, format_of

type Answers = Iterable[Sequence[object]]

BYTE_ORDER_MARK = "\ufeff"
FORMULA_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"  # the full-width forms too, which Excel takes in some languages
NEGATIVE_NUMBER = r"-(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def check_output(table: Table, path: Path) -> None:
    """Refuses a format that is not written. Each of the others can hold any table."""
    if format_of(path) not in ("csv", "tsv", "jsonl", "parquet"):
        raise ValueError(
            f"Cannot write {path}: its name must end in .csv, .tsv, .jsonl or .parquet. A spreadsheet opens .csv."
        )


def write_table(table: Table, added: dict[str, type], answers: Answers, destination: Path, *, like: Path) -> None:
    """Writes `destination` in the format of `like`'s suffix. After an error, the caller removes what was written.

    `added` maps the new columns to str, bool or float. `answers` has their values for each row, None if missing.
    """
    check_output(table, like)
    if taken := [name for name in added if name in table.columns]:
        raise ValueError(f"Cannot write {like}: {table.path} already has a column named {taken[0]!r}.")
    try:
        if destination.exists() and destination.samefile(table.path):
            raise ValueError(f"Cannot write {like}: it is the input.")
        with destination.open("wb") as file:
            match format_of(like):
                case "parquet":
                    from serving.table.writing_parquet import write_parquet  # spares text files the import of pyarrow

                    write_parquet(table, added, answers, file)
                case "jsonl":
                    _write_lines(_json_lines(table, added, answers), file)
                case name:
                    _write_lines(_delimited_lines(table, added, answers, _dialect(table, name)), file)
    except OSError as error:
        raise ValueError(f"Cannot write {like}: {error.strerror or error}.") from None


def _write_lines(lines: Iterable[str], file: BinaryIO) -> None:
    file.writelines(line.encode(errors="backslashreplace") for line in lines)  # generated JSON may hold half a pair


def _json_lines(table: Table, added: dict[str, type], answers: Answers) -> Iterator[str]:
    for record, values in zip(table.records(), answers, strict=True):
        own = record.json or json_text(dict(zip(table.columns, record.values, strict=True)))
        new = json_text(dict(zip(added, values, strict=True)))
        yield "{" + ", ".join(filter(str.strip, (own[1:-1], new[1:-1]))) + "}\n"


def _dialect(table: Table, output_format: str) -> Dialect:
    """The input's dialect, which the user's spreadsheet opens, unless the user asks for the other format."""
    dialect = table.source.dialect if isinstance(table.source, Delimited) else Dialect(",")
    if output_format == "tsv":
        return dialect._replace(delimiter="\t", declared=False)
    return dialect if format_of(table.path) == "csv" else dialect._replace(delimiter=",", declared=False)


def _delimited_lines(table: Table, added: dict[str, type], answers: Answers, dialect: Dialect) -> Iterator[str]:
    if dialect.byte_order_mark:
        yield BYTE_ORDER_MARK
    if dialect.declared:
        yield f"sep={dialect.delimiter}{dialect.newline}"
    guard = FormulaGuard(dialect.delimiter)
    rows = zip((record.values for record in table.records()), answers, strict=True)
    for own, new in chain([(table.columns, list(added))], rows):
        line = io.StringIO()
        # csv quotes only the line breaks that are in its terminator, so it gets the one that has both.
        writer = csv.writer(line, delimiter=dialect.delimiter, lineterminator="\r\n")
        writer.writerow([*map(cell_text, own), *(guard.as_text(cell_text(value)) for value in new)])
        yield line.getvalue().removesuffix("\r\n") + dialect.newline


class FormulaGuard:
    """Puts an apostrophe wherever a spreadsheet could find the start of a formula.

    That is not only the start of the cell. A spreadsheet that expects another delimiter than the file's does not see
    the cell's quotes, and so starts a new cell after that delimiter and after a line break.
    """

    def __init__(self, delimiter: str) -> None:
        breaks = ",;\t\r\n".replace(delimiter, "")
        self._start = re.compile(rf"(?!{NEGATIVE_NUMBER}\Z)(?:[\t\r]|[\s\x00-\x1f\ufeff]*{FORMULA_SIGN})")
        number = rf"{NEGATIVE_NUMBER}[\]}}]*(?:[{breaks}]|\Z)"  # the brackets keep a JSON list of numbers valid
        self._inside = re.compile(rf'[{breaks}](?:[^\S{breaks}]|")*(?={FORMULA_SIGN})(?!{number})')

    def as_text(self, text: str) -> str:
        return ("'" if self._start.match(text) else "") + self._inside.sub(r"\g<0>'", text)

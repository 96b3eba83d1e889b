"""CSV and TSV, by the standard library, which gives every cell as it is and tells each row's line."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from serving.table.formats.grid import MAX_TITLE_ROWS, Grid, GridRow
from serving.table.formats.source import Record, encoding_of, shorten, text_lines

MAX_CELL_CHARACTERS = 2**25  # also bounds what an unclosed quote can take into memory
DELIMITERS = "\t;,|"  # if a header holds several, the first: a name is likelier to hold a comma than a semicolon
QUOTING_RULE = "Put such a cell in quotes, and double each quote inside it"


class Dialect(NamedTuple):
    delimiter: str
    newline: str = "\n"
    byte_order_mark: bool = False
    declared: bool = False  # by a first line such as sep=;


class Delimited:
    def __init__(self, file: BinaryIO, usual_delimiter: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))  # csv has only this process-wide limit
        self.dialect = _read_dialect(file, usual_delimiter)
        self._grid = Grid(self._rows(file), delimited=True)
        self._grid.check(self._rows(file))
        self.columns, self.notes = self._grid.columns, self._grid.notes
        if len(self.columns) == 1:
            self.notes.append(f"it has a single column, named {shorten(self.columns[0])!r}.")

    def records(self, file: BinaryIO) -> Iterator[Record]:
        return self._grid.records(self._rows(file))

    def _rows(self, file: BinaryIO) -> Iterator[GridRow]:
        delimiter, latest = self.dialect.delimiter, ""

        def lines() -> Iterator[str]:
            nonlocal latest
            for index, line in enumerate(text_lines(file, newline="")):
                latest = "\n" if index == 0 and self.dialect.declared else line
                yield latest

        reader = csv.reader(lines(), delimiter=delimiter, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                row = GridRow(start, next(reader))
            except StopIteration:
                return
            except csv.Error as error:
                if reader.line_num > start or "field limit" in str(error):
                    raise ValueError(
                        f"the row on line {start} has a quote that is not closed properly, or a cell of more than "
                        f"{MAX_CELL_CHARACTERS:,} characters (line {reader.line_num}: {error}). {QUOTING_RULE}."
                    ) from None
                # No other line was taken in, so only this row is in doubt. In TSV without quoting, it is even right.
                fault = f"line {start} has a cell that starts with a quote and does not end with it. {QUOTING_RULE}"
                row = GridRow(start, latest.rstrip("\r\n").split(delimiter), None if delimiter == "\t" else fault)
            yield row


def _read_dialect(file: BinaryIO, usual_delimiter: str) -> Dialect:
    lines = text_lines(file, newline="")
    first = next(lines, "")
    marked, newline = encoding_of(file) != "utf-8", "\r\n" if first.endswith("\r\n") else "\n"
    if declared := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', first, re.IGNORECASE):
        return Dialect(declared[1], newline, marked, declared=True)
    # A title may have no delimiter. In TSV the lines below are not asked, as a single column's commas are not quoted.
    top = islice(filter(str.strip, chain([first], lines)), 1 if usual_delimiter == "\t" else MAX_TITLE_ROWS + 1)
    return Dialect(next(filter(None, map(_delimiter_of, top)), usual_delimiter), newline, marked)


def _delimiter_of(line: str) -> str | None:
    """Only the delimiter is taken from the sniffer, and `Grid.check` holds that against every row."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    try:
        return sniffer.sniff(line[:1000].rstrip("\r\n"), DELIMITERS).delimiter
    except csv.Error:
        return None

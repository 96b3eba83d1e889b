"""The header and the rows of a grid of text, which is what CSV, TSV and xlsx hold."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from serving.table.formats.source import Faults, Record, shorten
from serving.table.formats.values import json_text

MAX_TITLE_ROWS = 10


class GridRow(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class Grid:
    """Where a grid's header is, and which of its columns have names.

    In a delimited file, a row that is too short may have lost a cell anywhere, so it has a fault. In a sheet, a cell's
    place is certain.
    """

    def __init__(self, top: Iterable[GridRow], *, delimited: bool) -> None:
        self._delimited = delimited
        self._unit = "line" if delimited else "row"
        self.notes: list[str] = []
        head = list(islice((row for row in top if row.filled), MAX_TITLE_ROWS + 2))
        if not head:
            raise ValueError("it is empty. A table needs a header and at least one row.")
        titles = _count_title_rows(head, delimited)
        self._header, *below = head[titles:]
        self._where = f"{self._unit} {self._header.line}"
        if self._header.fault:
            raise ValueError(f"the header cannot be read: {self._header.fault}")
        if not below:
            raise ValueError(f"it has a header, on {self._where}, and no rows.")
        self._first_line = below[0].line
        if titles:
            title = shorten(" / ".join(row.filled[0] for row in head[:titles]))
            self.notes.append(f"the header is on {self._where}. The title above it, {title!r}, is left out.")

        names = self._header.cells
        self._places = [place for place, name in enumerate(names) if name.strip()]
        if self._places[0] > 0 and any(row.cells[0].strip() for row in below):
            self._places.insert(0, 0)  # pandas and R write their row labels under an empty name
        self._unnamed = sorted(set(range(self._places[-1])) - set(self._places))
        self.columns = [names[place] for place in self._places]
        name, count = Counter(self.columns).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"the header, on {self._where}, has {count} columns named {shorten(name)!r}. Give each its own name."
            )

    def check(self, rows: Iterable[GridRow]) -> None:
        """Goes through all the rows, and refuses a header that does not fit them."""
        faults = Faults()
        for record in self.records(rows):
            faults.add(record)
        # A title that holds a delimiter passes for a header, and the real one for a bad row after an empty row.
        is_title = faults.first is not None and faults.first.line == self._first_line > self._header.line + 1
        if faults.count and (is_title or len(self.columns) == 1 or (faults.prevail and faults.count > 1)):
            advice = "give every column a name"
            if self._delimited:
                advice += (
                    ", give every row a cell for each, and quote cells that hold the delimiter. "
                    "A first line such as sep=; or sep=, sets the delimiter"
                )
            raise ValueError(
                f"the rows do not fit the header on {self._where}, {shorten(json_text(self.columns), 120)}. "
                f"If that is a title, delete what is above the real header. Otherwise {advice}. {faults.describe()}"
            )
        if self._empty_rows:
            self.notes.append(f"empty rows are left out: {self._empty_rows:,}.")
        if self._unnamed:
            self.notes.append(f"columns without a name are left out: {len(self._unnamed):,}.")

    def records(self, rows: Iterable[GridRow]) -> Iterator[Record]:
        width = self._places[-1] + 1
        empty_rows, gap, previous = 0, 0, self._header.line
        for line, cells, fault in rows:
            if line <= self._header.line:
                continue
            if not any(map(str.strip, cells)):
                gap += 1
                continue
            empty_rows += gap if self._delimited else line - previous - 1  # a sheet does not store its empty rows
            gap, previous = 0, line
            if len(cells) < width:
                if self._delimited:
                    fault = fault or f"line {line} has only {len(cells)} of the header's {width} cells"
                cells = cells + [""] * (width - len(cells))
            if strays := [cell for cell in (*(cells[at] for at in self._unnamed), *cells[width:]) if cell.strip()]:
                cause = fault or f"{self._unit} {line} has more cells than the header has names"
                fault = f"{cause}; left over: {json_text(strays)}"
            yield Record(line, [cells[place] for place in self._places], fault)
        self._empty_rows = empty_rows


def _count_title_rows(head: list[GridRow], delimited: bool) -> int:
    """A title is rows of one cell each, above a header of several names.

    It could as well be the header of one column, above cells with unquoted delimiters, so something must set it apart.
    If nothing does, `check` refuses it.
    """
    index = next((index for index, row in enumerate(head[: MAX_TITLE_ROWS + 1]) if len(row.filled) > 1), 0)
    if not index:
        return 0
    above, header = head[index - 1 : index + 1]
    has_gap = header.line > above.line + 1 + (above.filled[0].count("\n") if delimited else 0)
    # Above two cells, a row as wide as the table may be a header that lacks one name.
    spans_table = len(header.filled) > 2 and (not delimited or len(above.cells) == len(header.cells))
    return index if has_gap or spans_table or above.filled[0].startswith("# ") else 0

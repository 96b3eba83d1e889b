"""xlsx, by openpyxl, which tells a cell's number format: the 0042 that a user sees is often stored as 42."""

import datetime
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO

from serving.table.formats.grid import MAX_TITLE_ROWS, Grid, GridRow
from serving.table.formats.source import Record
from serving.table.formats.values import cell_text
from serving.table.formats.xlsx import Book, SheetRow, open_book, reporting_damage

BATCH_ROWS = 256
# Such as 0000, 0.00 and 0%, with any separators of thousands
PLAIN_FORMAT = re.compile(r"[#,]*(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent> ?%)?")
ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff])_")  # of a control character, or of an underscore before an x


class Workbook:
    def __init__(self, file: BinaryIO) -> None:
        with open_book(file) as book:
            self._title = _chosen_sheet(book)
            others = ", ".join(repr(title) for title in book.paths if title != self._title)
            which = f"only the sheet {self._title!r} is read, and not {others}. To read another, move it to the front."
            try:
                self._grid = Grid(_rows(book, self._title), delimited=False)
                self._grid.check(_rows(book, self._title))
            except ValueError as error:
                raise ValueError(f"{error} Note that {which}" if others else str(error)) from None
        self.columns = self._grid.columns
        self.notes = [which, *self._grid.notes] if others else self._grid.notes

    def records(self, file: BinaryIO) -> Iterator[Record]:
        with open_book(file) as book:
            yield from self._grid.records(_rows(book, self._title))


def _chosen_sheet(book: Book) -> str:
    """The first that is visible and not empty, unless that could be a cover page."""
    widths = ((title, width) for title in book.visible if (width := _width(book, title)))
    first, width = next(widths, (None, 0))
    if first is None:
        raise ValueError("it is empty. A table needs a visible sheet with a header and at least one row.")
    if width == 1 and (wider := next((title for title, width in widths if width > 1), None)):
        raise ValueError(
            f"its first sheet, {first!r}, has a single column, so the table may as well be {wider!r}. "
            f"Move {wider!r} to the front to read it, or hide it to read {first!r}."
        )
    return first


def _width(book: Book, title: str) -> int:
    widths = filter(None, (len(row.filled) for row in _rows(book, title)))
    return max(islice(widths, MAX_TITLE_ROWS + 1), default=0)


def _rows(book: Book, title: str) -> Iterator[GridRow]:
    rows = book.rows(title)
    while True:
        with reporting_damage():
            batch = [_grid_row(row) for row in islice(rows, BATCH_ROWS)]
        if not batch:
            return
        for row in batch:
            if row.fault:
                raise ValueError(row.fault)
            yield row


def _grid_row(row: SheetRow) -> GridRow:
    texts = {cell.column: _shown(cell) for cell in row.cells if cell.value is not None}
    cells = [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]
    if not row.uncomputed:
        return GridRow(row.number, cells)
    place = row.uncomputed[0].coordinate
    fault = f"the formula in {place} has no stored result. Open the file in a spreadsheet, and save it."
    return GridRow(row.number, cells, fault)


def _shown(cell: Any) -> str:
    match value := cell.value:
        case str():
            return ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float():
            return _number_text(value, cell.number_format)
        case datetime.datetime() if value.time() == datetime.time() and "h:" not in cell.number_format.lower():
            return value.date().isoformat()
    return cell_text(value)


def _number_text(value: float, number_format: str) -> str:
    """A format adds its zeros and its percent sign, but never rounds a digit away."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # a spreadsheet shows 15 digits
    plain = PLAIN_FORMAT.fullmatch(number_format)
    if not plain:
        return f"{number:f}"
    whole, _, decimals = f"{abs(number.scaleb(2) if plain['percent'] else number):f}".partition(".")
    decimals = decimals.ljust(len(plain["decimals"] or ""), "0")
    digits = whole.zfill(len(plain["whole"])) + (f".{decimals}" if decimals else "")
    return ("-" if number < 0 else "") + digits + (plain["percent"] or "")

"""xlsx, by openpyxl, which tells a cell's number format: the 0042 that a user sees is often stored as 42."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO

import openpyxl

from serving.table.formats.grid import Grid, GridRow
from serving.table.formats.source import Record
from serving.table.formats.values import cell_text

BATCH_ROWS = 256
# Such as 0000, 0.00 and 0%, with any separators of thousands
PLAIN_FORMAT = re.compile(r"[#,]*(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent> ?%)?")
ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


class Workbook:
    def __init__(self, file: BinaryIO) -> None:
        with _library_calls():
            sheets = _load(file).worksheets
            shown = (sheet for sheet in sheets if sheet.sheet_state == "visible")
            filled = (sheet for sheet in shown if any(row.filled for row in _sheet_rows(sheet)))
            self._title = next(filled, sheets[0]).title
        others = ", ".join(repr(sheet.title) for sheet in sheets if sheet.title != self._title)
        which = f"only the sheet {self._title!r} is read, and not {others}. To read another, move it to the front."
        try:
            self._grid = Grid(self._rows(file), delimited=False)
            self._grid.check(self._rows(file))
        except ValueError as error:
            raise ValueError(f"{error} Note that {which}" if others else str(error)) from None
        self.columns = self._grid.columns
        self.notes = [which, *self._grid.notes] if others else self._grid.notes

    def records(self, file: BinaryIO) -> Iterator[Record]:
        return self._grid.records(self._rows(file))

    def _rows(self, file: BinaryIO) -> Iterator[GridRow]:
        with _library_calls():
            rows = _sheet_rows(_load(file)[self._title])
        while True:
            with _library_calls():  # not around the yield, where the filter would hide the caller's warnings
                batch = list(islice(rows, BATCH_ROWS))
            if not batch:
                return
            yield from batch


@contextmanager
def _library_calls() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that saving would lose
            yield
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise ValueError(
            f"it is damaged, has a password, or is not xlsx ({error}). Save it again as an Excel Workbook, or as CSV."
        ) from None


def _load(file: BinaryIO) -> openpyxl.Workbook:
    return openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _sheet_rows(sheet: Any) -> Iterator[GridRow]:
    sheet.reset_dimensions()  # some programs state too small a size, and openpyxl would stop there
    for line, cells in enumerate(sheet.iter_rows(), 1):
        yield GridRow(line, [_shown(cell) for cell in cells])


def _shown(cell: Any) -> str:
    match value := cell.value:
        case str():
            return ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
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

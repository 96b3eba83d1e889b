"""The cells of an xlsx file, in memory that does not grow with its rows.

openpyxl reads the workbook, the styles and each cell. Its own loop over a sheet is not used, because even in read-only
mode that holds every string of the workbook, and something of every row.
"""

import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import Element

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.worksheet._reader import DATA_TAG, FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from serving.jobs.ledger import temporary_database


class SheetRow(NamedTuple):
    number: int
    cells: list[Any]  # openpyxl's, each with its `column`. Empty ones may be missing
    uncomputed: list[Any]  # those with a formula and no result, as a script writes them


class Book:
    def __init__(self, file: BinaryIO, database: sqlite3.Connection) -> None:
        reader = ExcelReader(file, data_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self._archive, self._workbook = reader.archive, reader.wb
        self._styled = reader.wb.create_sheet()  # a cell finds its number format through a sheet, any sheet
        sheets = [(sheet, link.target) for sheet, link in reader.parser.find_sheets() if "chartsheet" not in link.Type]
        self.paths: dict[str, str] = {sheet.name: path for sheet, path in sheets}
        self.visible: list[str] = [sheet.name for sheet, _ in sheets if sheet.state == "visible"]
        self._strings = _Strings(database)
        if part := reader.package.find(SHARED_STRINGS):
            with self._archive.open(part.PartName[1:]) as xml:
                self._strings.read(xml)

    def rows(self, title: str) -> Iterator[SheetRow]:
        book = self._workbook
        with self._archive.open(self.paths[title]) as xml:
            parser = WorkSheetParser(xml, self._strings, True, book.epoch, book._date_formats, book._timedelta_formats)
            for row in _children(xml, DATA_TAG, ROW_TAG):
                number, fields = parser.parse_row(row)
                parser.row_dimensions.clear()
                cells = [ReadOnlyCell(self._styled, **each) for each in fields]
                empty = ((cell, element) for cell, element in zip(cells, row, strict=True) if cell.value is None)
                yield SheetRow(number, cells, [cell for cell, element in empty if _awaits_result(element)])


@contextmanager
def open_book(file: BinaryIO) -> Iterator[Book]:
    with temporary_database() as database:
        with reporting_damage():
            book = Book(file, database)
        yield book


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Never around a yield, where the filter would hide the caller's warnings."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that saving would lose
            yield
    except sqlite3.OperationalError:  # a full disk, which is no fault of the file
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise ValueError(
            f"it is damaged, has a password, or is not xlsx ({error}). Save it again as an Excel Workbook, or as CSV."
        ) from None


class _Strings:
    """The workbook's list of texts, on disk. Cells hold places in it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE strings (place INTEGER PRIMARY KEY, text TEXT)")

    def read(self, xml: IO[bytes]) -> None:
        items = _children(xml, f"{{{SHEET_MAIN_NS}}}sst", f"{{{SHEET_MAIN_NS}}}si")
        texts = (Text.from_tree(item).content for item in items)
        self._database.executemany("INSERT INTO strings VALUES (?, ?)", enumerate(texts))

    def __getitem__(self, place: int) -> str:
        [(text,)] = self._database.execute("SELECT text FROM strings WHERE place = ?", (place,))
        return text


def _children(xml: IO[bytes], parent_tag: str, tag: str) -> Iterator[Element]:
    """Each is dropped from the tree once it has been used."""
    events = iterparse(xml, events=("start", "end"))
    parent = next((element for _, element in events if element.tag == parent_tag), None)
    if parent is None:
        return
    for event, element in events:
        if element is parent:
            return
        if event == "end" and element.tag == tag:
            yield element
            parent.remove(element)


def _awaits_result(empty_cell: Element) -> bool:
    """A formula whose result is the empty text has the type "str"."""
    return empty_cell.find(FORMULA_TAG) is not None and empty_cell.get("t") != "str"

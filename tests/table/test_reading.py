"""Tables as people and programs save them give the same cells, or a message that names the cause. No model runs."""

import csv
import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serving.table.reading import open_table
from tests.table.tables import HEADER, ROWS, as_excel_saves, delimited, read, saved, workbook

CLEAN = delimited()
SEMICOLONS = delimited(delimiter=";")
TEXT_ROWS = [HEADER, *ROWS[:2]]  # openpyxl would save the third as a formula
SAME_TABLE = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": delimited(delimiter="\t"),
    "bars": delimited(delimiter="|"),
    "declared delimiter": "sep=;\n" + SEMICOLONS,
    "all quoted": delimited(quoting=csv.QUOTE_ALL),
    "windows": delimited(newline="\r\n", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "old mac": delimited(newline="\r", quoting=csv.QUOTE_ALL),
    "utf-16": delimited(delimiter="\t").encode("utf-16"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + delimited([HEADER, [], ROWS[0], ["", "", ""], ["  "], *ROWS[1:], [], []]),
    "trailing delimiter": delimited([*row, ""] for row in (HEADER, *ROWS)),
    "title": "Spring catalog\nDraft\n\n" + SEMICOLONS,
    "padded title": "Catalog, spring;;\n;;\n" + SEMICOLONS,
    "padded title without a gap": "Spring catalog,,\n" + CLEAN,
    "comment": "# Exported: 2024-03-14\n" + CLEAN,
}


def notes(path):
    with open_table(path) as table:
        return [note.removeprefix(f"{path}: ") for note in table.notes]


def faults(path):
    with open_table(path) as table:
        return {row.line: row.fault for row in table.rows()}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_delimited_file_gives_the_same_cells_however_it_was_saved(tmp_path, form):
    assert read(saved(tmp_path / "Größen [1].CSV", SAME_TABLE[form])) == [HEADER, *ROWS]


def test_what_is_left_out_is_told(tmp_path):
    rows = [["Spring"], [], ["a", "", "b"], ["1", "", "2"], [], [], ["3", "", "4"]]
    workbook(Sheet=rows).save(tmp_path / "t.xlsx")
    for path, unit in ((saved(tmp_path / "t.csv", delimited(rows)), "line"), (tmp_path / "t.xlsx", "row")):
        assert notes(path) == [
            f"the header is on {unit} 3. The title above it, 'Spring', is left out.",
            "empty rows are left out: 2.",
            "columns without a name are left out: 1.",
        ]


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("t.csv", 'review\n"Good, cheap"\nBad\n', [["review"], ["Good, cheap"], ["Bad"]]),
        ("t.tsv", "review\nGood, cheap\nBad, slow\n", [["review"], ["Good, cheap"], ["Bad, slow"]]),
        ("t.tsv", 'a\tb\n"Big" lamp\t12" tall\n', [["a", "b"], ['"Big" lamp', '12" tall']]),
        ("t.csv", ",a,b\n0,x,y\n", [["", "a", "b"], ["0", "x", "y"]]),
        ("t.csv", "#,a\n1,x\n", [["#", "a"], ["1", "x"]]),
    ],
    ids=["one column", "one column with commas", "tsv without quoting", "index of pandas", "number sign"],
)
def test_unusual_tables_keep_their_cells(tmp_path, name, content, cells):
    assert read(saved(tmp_path / name, content)) == cells


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "it is empty"),
        ("t.csv", "a,b\n\n", "a header, on line 1, and no rows"),
        ("t.csv", "a,b,a\n1,2,3\n", "2 columns named 'a'"),
        ("t.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ("t.csv", 'a,b\n1,"open\n2,x\n3,y\n', "line 2 has a quote that is not closed"),
        ("t.csv", "Spring catalog\n" + SEMICOLONS, "If that is a title"),
        ("t.csv", "Catalog, spring\n\nsku;price\n1;2,50\n2;3,50\n3;4,50\n", "If that is a title"),
        ("t.csv", "Item,,Cost\n" + CLEAN, "do not fit the header on line 1"),
        ("t.csv", "review\nGood, cheap\nBad, slow\n", "quote cells that hold the delimiter"),
        ("t.csv", "name,\nkettle,red\nlamp,blue\n", "give every column a name"),
        ("t.jsonl", "\n", "it is empty"),
        ("t.json", '[\n{"a": 1},\n{"a": 2}\n]', "If this is a JSON array"),
        ("t.parquet", CLEAN, "is not Parquet"),
        ("t.xlsx", CLEAN, "is not xlsx"),
        ("t.csv.gz", CLEAN, "Unpack it"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_is_no_table_or_is_ambiguous_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{message}"):
        read(saved(tmp_path / name, content))


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "t.csv")
    with pytest.raises(ValueError, match="regular file"):
        read(tmp_path / "t.csv")


def test_a_bad_row_has_a_fault_and_the_others_none(tmp_path):
    found = faults(saved(tmp_path / "t.csv", 'a,b\n1\n1,"two\nlines"\n1,2,3\n"x"y,2\n' + "1,2\n" * 3))
    assert [line for line, fault in found.items() if not fault] == [3, 7, 8, 9]
    assert "only 1 of the header's 2" in found[2] and 'left over: ["3"]' in found[5] and "quote" in found[6]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_json_lines_has_all_keys_and_every_digit(tmp_path, encoding, newline):
    lines = ['{"a": 1.10, "b": "x\u2028y"}', " ", '{"c": [1e5, {"é": null}], "a": 123456789012345678901, "b": null}']
    assert read(saved(tmp_path / "t.ndjson", newline.join(lines).encode(encoding))) == [
        ["a", "b", "c"],
        ["1.10", "x\u2028y", ""],
        ["123456789012345678901", "", '[1e5, {"é": null}]'],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1},', "is not valid JSON"),
        ("[1]", "is not a JSON object"),
        ('{"a": 1, "a": 2}', "repeats the key 'a'"),
        (r'{"a": "\ud83d"}', "half of a character"),
        ('{"a": ' + "[" * 101 + "]" * 101 + "}", "nested more than 100 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_is_kept_in_its_fault(tmp_path, line, message):
    found = faults(saved(tmp_path / "t.jsonl", f'{{"a": 1}}\n{line}\n{{"a": 3}}\n'))
    assert found[1] is found[3] is None and message in found[2] and found[2].endswith(line)


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": [["Spring catalog"], *TEXT_ROWS]},
        {"Data": [[], [None, "Two\nlines"], [], *([None, *row] for row in TEXT_ROWS)]},
        {"Empty": [], "Data": TEXT_ROWS, "Notes": [["a", "b"], ["c", "d"]]},
    ],
    ids=["title", "offset", "other sheets"],
)
def test_a_sheet_gives_the_same_cells_however_it_is_laid_out(tmp_path, sheets):
    workbook(**sheets).save(path := tmp_path / "t.xlsx")
    assert read(path) == TEXT_ROWS
    assert ("only the sheet 'Data' is read" in notes(path)[0]) == (len(sheets) > 1)


def test_a_cover_sheet_is_not_taken_for_the_table(tmp_path):
    book = workbook(About=[["Exported"], ["today"]], Data=TEXT_ROWS)
    book.save(path := tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="Move 'Data' to the front"):
        read(path)
    book["Data"].sheet_state = "hidden"
    book.save(path)
    assert read(path) == [["Exported"], ["today"]]


def test_a_sheets_cells_keep_their_zeros_and_all_their_digits(tmp_path):
    cells = [
        (42, "0000", "0042"),
        (35.5, "#,##0.00", "35.50"),
        (1.2345, "0.00", "1.2345"),
        (-0.125, "0%", "-12.5%"),
        (0.1 + 0.7, "General", "0.8"),
        (4006381333931, "General", "4006381333931"),
        (True, "General", "TRUE"),
        ("#N/A", "General", "#N/A"),
        (datetime.date(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
        (datetime.datetime(2024, 1, 2), "yyyy-mm-dd h:mm", "2024-01-02 00:00:00"),
    ]
    book = workbook(Sheet=[["value"], *([value] for value, _, _ in cells)])
    for cell, (_, number_format, _) in zip(book.active["A"][1:], cells, strict=True):
        cell.number_format = number_format
    book.save(path := tmp_path / "t.xlsx")
    assert read(path)[1:] == [[text] for _, _, text in cells]


def test_escapes_and_formulas_are_read_as_a_spreadsheet_shows_them(tmp_path):
    formulas = ["<c><f>1+1</f><v>2</v></c>", '<c t="str"><f>""</f><v></v></c>']
    rows = [["a", "b"], ["one_x000D_two", "box005F_ _x005F_x000D_"], formulas]
    assert read(as_excel_saves(tmp_path / "t.xlsx", rows))[1:] == [["one\rtwo", "box005F_ _x000D_"], ["2", ""]]


def test_a_formula_without_a_result_is_not_taken_for_an_empty_cell(tmp_path):
    workbook(Sheet=[HEADER, *ROWS]).save(path := tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="the formula in B4 has no stored result"):
        read(path)


def test_a_damaged_sheet_is_refused(tmp_path):
    with pytest.raises(ValueError, match="it is damaged"):
        read(as_excel_saves(tmp_path / "t.xlsx", [["a", "b"], ["1", "2"], ["<c><v>3</c>"]]))


def test_parquet_without_rows_is_refused(tmp_path):
    pq.write_table(pa.table({"a": pa.array([], pa.string())}), path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="no rows"):
        read(path)

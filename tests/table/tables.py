"""Small tables in every format, and independent readers of what is written."""

import csv
import io
import json
import zipfile

import openpyxl
import pyarrow.parquet as pq

from serving.table.reading import open_table
from serving.table.writing import write_table

HEADER = ["sku", "title", "price"]
ROWS = [["0042", 'Café kettle, 12" tall', "35,50"], ["0043", "Lamp; glass\nwhite", ""], ["1e5", "=1+1", "7"]]
OUTPUTS = ("csv", "tsv", "jsonl", "parquet")
NAMESPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
STRINGS_PART = (
    '<Override PartName="/xl/sharedStrings.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"/>'
)


def delimited(rows=(HEADER, *ROWS), newline="\n", **dialect):
    csv.writer(text := io.StringIO(), lineterminator=newline, **dialect).writerows(rows)
    return text.getvalue()


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def as_excel_saves(path, rows):
    """Texts are in a list of their own, and every row has a height. A cell that starts with <c is given as XML."""
    texts, lines = [], []
    for number, row in enumerate(rows, 1):
        cells = []
        for cell in row:
            cells.append(cell if cell.startswith("<c") else f'<c t="s"><v>{len(texts)}</v></c>')
            texts += [] if cell.startswith("<c") else [f"<si><t>{cell}</t></si>"]
        lines.append(f'<row r="{number}" ht="15">{"".join(cells)}</row>')
    workbook(Sheet=[]).save(blank := io.BytesIO())
    with zipfile.ZipFile(blank) as source, zipfile.ZipFile(path, "w") as target:
        parts = {name: source.read(name).decode() for name in source.namelist()}
        parts["xl/worksheets/sheet1.xml"] = (
            f"<worksheet {NAMESPACE}><sheetData>{''.join(lines)}</sheetData></worksheet>"
        )
        parts["xl/sharedStrings.xml"] = f"<sst {NAMESPACE}>{''.join(texts)}</sst>"
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", f"{STRINGS_PART}</Types>")
        for name, text in parts.items():
            target.writestr(name, text)
    return path


def read(path):
    """The header and the rows. None may have a fault."""
    with open_table(path) as table:
        rows = list(table.rows())
        assert [row.fault for row in rows if row.fault] == []
        return [table.columns, *(list(row.cells.values()) for row in rows)]


def rewritten(path, suffix, added=None, answers=None):
    output = path.with_name(f"out.{suffix}")
    with open_table(path) as table:
        answers = ([None] for _ in table.records()) if answers is None else answers
        write_table(table, added or {"error": str}, answers, output, like=output)
    return output


def load(path):
    """The rows as another program finds them."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t", strict=True))

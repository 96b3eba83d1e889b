"""Every format to every format: the cells are unchanged, and answers are never formulas. No model runs."""

import csv
import datetime
import gc
import io
import json
import tracemalloc
from decimal import Decimal
from itertools import repeat

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serving.table.reading import open_table
from serving.table.writing import write_table
from tests.table.jobs import disk_of, listings
from tests.table.tables import OUTPUTS, as_excel_saves, delimited, load, read, rewritten, saved

INPUTS = (*OUTPUTS, "xlsx")
TEXTS = [
    *("0042", "1e5", "1.10", "123456789012345678901", "01/02/2024", "TRUE", "null", "NaN", "", " padded "),
    *("=1+1", "-5", '"quoted"', 'a,b;c\td"e', "one\ntwo", "one\r\ntwo\r", "back\\slash", "é\u2028👩‍💻", '{"a": [1]}'),
]
ADDED = {"flag": bool, "score": float, "error": str}
MOMENT = datetime.datetime(2024, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
TYPED = {  # a column of Parquet, its text, and its JSON
    "long": (pa.array([2**64 - 1, None], pa.uint64()), "18446744073709551615", 2**64 - 1),
    "single": (pa.array([0.1, None], pa.float32()), "0.1", 0.1),
    "money": (pa.array([Decimal("1.10"), None]), "1.10", 1.1),
    "yes": (pa.array([True, None]), "true", True),
    "day": (pa.array([MOMENT.date(), None]), "2024-01-02", "2024-01-02"),
    "moment": (pa.array([MOMENT, None]), *["2024-01-02 03:04:05+00:00"] * 2),
    "nanos": (pa.array([1, None], pa.timestamp("ns")), *["1970-01-01 00:00:00.000000001"] * 2),
    "bytes": (pa.array([b"\xff\x00", None]), "/wA=", "/wA="),
    "category": (pa.array(["red", None]).dictionary_encode(), "red", "red"),
    "nested": (pa.array([{"a": [1, None]}, None]), '{"a": [1, null]}', {"a": [1, None]}),
}


def table_of(path, header, rows):
    records = [dict(zip(header, row, strict=True)) for row in rows]
    match path.suffix:
        case ".csv" | ".tsv":
            saved(path, delimited([header, *rows], "\r\n", delimiter="," if path.suffix == ".csv" else "\t"))
        case ".jsonl":
            saved(path, "".join(f"{json.dumps(record)}\n" for record in records))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        case ".xlsx":
            as_excel_saves(path, [[cell.replace("\r", "_x000D_") for cell in row] for row in (header, *rows)])
    return path


@pytest.mark.parametrize("target", OUTPUTS)
@pytest.mark.parametrize("source", INPUTS)
def test_texts_come_back_unchanged_beside_their_answers(tmp_path, source, target):
    rows = [[f"{number:03}", text] for number, text in enumerate(TEXTS)]
    answers = [[True, 0.5, None], *([None, None, f"e{number}"] for number in range(1, len(rows)))]
    found = load(rewritten(table_of(tmp_path / f"in.{source}", ["id", "Text, é"], rows), target, ADDED, answers))
    if target in ("csv", "tsv"):
        answers = [["true", "0.5", ""], *(["", "", error] for _, _, error in answers[1:])]
    assert list(found[0]) == ["id", "Text, é", *ADDED]
    assert [list(row.values()) for row in found] == [row + new for row, new in zip(rows, answers, strict=True)]


def test_parquets_types_are_kept_or_spelled_out(tmp_path):
    table = pa.table({name: column for name, (column, _, _) in TYPED.items()}, metadata={"origin": "shop"})
    pq.write_table(table, path := tmp_path / "in.parquet", row_group_size=1)
    kept = pq.read_table(rewritten(path, "parquet")).drop_columns("error")
    assert kept.combine_chunks().equals(table) and kept.schema.metadata == {b"origin": b"shop"}
    for suffix, place, missing in (("csv", 1, ""), ("tsv", 1, ""), ("jsonl", 2, None)):
        first, second = load(rewritten(path, suffix))
        assert first == {name: forms[place] for name, forms in TYPED.items()} | {"error": missing}
        assert set(second.values()) == {missing}


def test_json_keeps_its_spelling_and_gets_types_only_where_nothing_is_lost(tmp_path):
    lines = [
        '{"n":9007199254740993,"x":1.10,"huge":123456789012345678901,"mixed":1,"yes":true,"s":"","o":{"a":[1e5]}}',
        '{"n": -1, "x": 2, "mixed": "007", "s": null}',
    ]
    path = saved(tmp_path / "in.jsonl", "\n".join(lines))
    assert rewritten(path, "jsonl").read_text().splitlines() == [f'{line[:-1]}, "error": null}}' for line in lines]
    first, second = (list(row.values()) for row in load(rewritten(path, "parquet")))
    assert first == [9007199254740993, 1.1, "123456789012345678901", "1", True, "", '{"a": [1e5]}', None]
    assert second == [-1, 2.0, None, "007", None, None, None, None]
    assert read(rewritten(path, "csv"))[1][:3] == ["9007199254740993", "1.10", "123456789012345678901"]


@pytest.mark.parametrize(
    ("content", "suffix", "written"),
    [
        ("\ufeffa;b\r\n1,5;x\r\n", "csv", "\ufeffa;b;error\r\n1,5;x;\r\n"),
        ("sep=;\na;b\n1;x\n", "csv", "sep=;\na;b;error\n1;x;\n"),
        ("sep=;\na;b\n1;x\n", "tsv", "a\tb\terror\n1\tx\t\n"),
        ("a,b\né,x\n".encode("utf-16"), "csv", "\ufeffa,b,error\né,x,\n"),
    ],
    ids=["windows", "declared", "to tsv", "utf-16"],
)
def test_the_output_opens_where_the_input_did(tmp_path, content, suffix, written):
    assert rewritten(saved(tmp_path / "in.csv", content), suffix).read_bytes() == written.encode()


@pytest.mark.parametrize("target", OUTPUTS)
def test_an_answer_is_never_a_formula_whatever_delimiter_a_spreadsheet_expects(tmp_path, target):
    formulas = [
        "=1+1",
        "+A1",
        "-A1",
        "@SUM(1)",
        " =1",
        "\t=1",
        "\r=1",
        "＝1",
        "-1+1",
        "a;=1",
        "a,=1",
        'a\n"=1',
        "a\t=1",
    ]
    harmless = ["-5", "-1.5e3", "a=b", "a - b", "[1,-2]", "$5"]
    path = table_of(tmp_path / "in.csv", ["id", "text"], [["1", "x"]] * len(formulas + harmless))
    output = rewritten(path, target, {"=name": str}, [[text] for text in formulas + harmless])
    cells = [list(row.values())[-1] for row in load(output)]
    if target in ("jsonl", "parquet"):
        assert cells == formulas + harmless
        return
    assert [cell.replace("'", "") for cell in cells] == formulas + harmless and cells[len(formulas) :] == harmless
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(output.read_bytes().decode(), newline=""), delimiter=delimiter)
        starts = {cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@＝"))}
        assert starts <= {"-5", "-1.5e3", "-2]", '-2]"'}


@pytest.mark.parametrize("target", OUTPUTS)
def test_answers_that_do_not_match_the_rows_are_refused(tmp_path, target):
    path = table_of(tmp_path / "in.csv", ["a", "b"], [["1", "2"]] * 2)
    for count in (1, 3):
        with pytest.raises(ValueError):
            rewritten(path, target, answers=[[None]] * count)


def test_the_input_is_never_written(tmp_path):
    path = saved(tmp_path / "in.csv", "a,b\n1,2\n")
    (link := tmp_path / "link.csv").symlink_to(path)
    with open_table(path) as table, pytest.raises(ValueError, match="it is the input"):
        write_table(table, {"error": str}, [[None]], link, like=link)
    assert path.read_text() == "a,b\n1,2\n"


@pytest.mark.parametrize("count", [20, 2000], ids=["when it closes", "midway"])
@pytest.mark.parametrize("target", OUTPUTS)
def test_a_full_disk_is_the_outputs_error(tmp_path, target, count):
    path = table_of(tmp_path / "in.csv", ["id", "text"], [[str(number), "lamp"] for number in range(count)])
    with pytest.raises(ValueError, match=f"^Cannot write .*out.{target}: File too large"), disk_of(100):
        rewritten(path, target)


@pytest.mark.parametrize("source", ["csv", "xlsx"])
def test_a_full_temporary_folder_stops_the_job_before_the_model_loads(job, source):
    """The index goes to the disk once it has outgrown SQLite's cache of 2 MB."""
    job.input = table_of(job.folder / f"in.{source}", ["a", "b"], [[price, "x" * 10**5] for *_, price in listings(30)])
    with disk_of(10**5):
        job.assert_refused("Set TMPDIR to a folder with room")


@pytest.mark.parametrize(
    ("source", "target"), [("csv", "jsonl"), ("jsonl", "csv"), ("parquet", "parquet"), ("xlsx", "tsv")]
)
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, source, target):
    """What Python and Arrow hold near the end, but before the reader has come to its last batch."""
    monkeypatch.setattr("serving.table.writing_parquet.GROUP_ROWS", 256)

    def held(count):
        path = table_of(tmp_path / f"in.{source}", ["text"], [[f"{number:0100}"] for number in range(count)])
        if source == "parquet":  # a page is read whole, and would hold all of so small a table
            pq.write_table(pq.read_table(path), path, use_dictionary=False, data_page_size=1, write_batch_size=256)
        sizes = []

        def answers():
            yield from repeat([None], count - 300)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
            yield from repeat([None], 300)

        tracemalloc.start()
        try:
            rewritten(path, target, answers=answers())
        finally:
            tracemalloc.stop()
        return sizes[0]

    rewritten(table_of(tmp_path / f"in.{source}", ["text"], [["a"]]), target)  # imports
    assert held(1600) - held(576) < 1024 * 40

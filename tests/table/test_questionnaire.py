"""The questions file, and what the model is shown of a row. No model runs."""

import json
import pickle
from pathlib import Path

import pytest

from serving.table.questionnaire import Questionnaire, RowInput, load_questions
from tests.table.jobs import COLOR, IS_RED, PRICE, SIZE


def input_of(cells, **options):
    return Questionnaire.read([PRICE], list(cells), **options).input_of(cells)


def test_the_columns_follow_the_questions():
    either = COLOR | {"name": "either", "choices": [{"value": True}, {"value": False}]}
    mixed = COLOR | {"name": "mixed", "choices": [{"value": True}, {"value": "maybe"}]}
    questionnaire = Questionnaire.read([PRICE, IS_RED, SIZE, either, mixed], ["title"], input_template="{title}")
    assert list(questionnaire.columns.items()) == [
        ("cost", str),
        *[("is_red", bool), ("is_red_confidence", float), ("bulk", float), ("bulk_confidence", float)],
        *[("either", bool), ("either_confidence", float), ("mixed", str), ("mixed_confidence", float)],
        ("error", str),
    ]
    assert pickle.loads(pickle.dumps(questionnaire)) == questionnaire


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ({"questions": [COLOR]}, "must be a list"),
        ([], "from 1 to 400 questions, not 0"),
        ([PRICE | {"name": f"q{i}"} for i in range(401)], "not 401"),
        (["What is it?"], r"questions\[0\] must be an object"),
        ([COLOR, PRICE | {"type": "extrakt"}], r"questions\[1\].*Did you mean extract"),
        ([COLOR | {"type": "CHOICE"}], r"not 'CHOICE'. Did you mean choice\?"),
        ([COLOR | {"type": ["choice"]}], "one of predicate, choice, score, extract, not a value of type list.$"),
        ([{"Type": "extract", "name": "a", "instructions": "?"}], "Did you mean type"),
        ([PRICE | {"shema": {}}], "Did you mean schema"),
        ([IS_RED | {"instruction": "?"}], "Did you mean instructions"),
        ([PRICE, IS_RED | {"name": None}], r"questions\[1\].name .* missing"),
        ([PRICE | {"name": " "}], "name must be a string that is not empty"),
        ([PRICE | {"name": "\ud800"}], "not valid Unicode"),
        ([PRICE | {"instructions": 3}], "instructions must be a string"),
        ([PRICE | {"schema": "string"}], "must be a JSON schema"),
        ([PRICE | {"schema": {"maximum": float("nan")}}], "not valid JSON"),
        ([COLOR, PRICE | {"schema": {"type": "strnig"}}], r"questions\[1\].schema: .*strnig"),
        ([COLOR, PRICE | {"name": "HUE"}], r"questions\[1\] .* 'HUE', .* a column of questions\[0\]"),
        ([PRICE | {"name": "Hue_Confidence"}, COLOR], r"'hue_confidence', .* a column of questions\[0\]"),
        ([PRICE | {"name": "title "}], "the table's column 'Title'"),
        ([COLOR | {"name": "score"}], "the table's column 'score_confidence'"),
        ([PRICE | {"name": "Error"}], "the column for errors"),
    ],
)
def test_wrong_questions_are_refused(questions, message):
    with pytest.raises(ValueError, match=message):
        Questionnaire.read(questions, ["Title", "score_confidence"])


@pytest.mark.parametrize("index", ["", "__index_level_0__"], ids=["csv", "parquet"])
def test_the_index_that_pandas_writes_is_not_shown(index):
    assert Questionnaire.read([COLOR], [index, "title"]).input_of({index: "17", "title": "lamp"}).text == "Title: lamp"


def test_a_table_with_an_error_column_is_refused():
    with pytest.raises(ValueError, match="the table's column 'ERROR'"):
        Questionnaire.read([PRICE], ["ERROR"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_file_may_be_in_any_of_jsons_encodings(tmp_path, encoding):
    questions = [PRICE | {"instructions": "Wie groß ist es?"}]
    (path := tmp_path / "q.json").write_bytes(json.dumps(questions, ensure_ascii=False).encode(encoding))
    assert load_questions(path) == questions


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["groß"]'.encode("cp1252"), "Save it as UTF-8"),
        ('[\n{“name”: "a"}]'.encode(), "line 2, column 2, at '“name”"),
        (b"", "line 1, column 1"),
        (b'[{"name": "a", "name": "b"}]', "the key 'name' twice"),
        (b"[" * 100_000, "not a JSON list"),
    ],
    ids=["cp1252", "curly quotes", "empty", "repeated key", "deep"],
)
def test_a_file_that_is_not_json_is_refused(tmp_path, content, message):
    (path := tmp_path / "q.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_questions(path)


@pytest.mark.parametrize("header", [("color", "list price", "note"), (" COLOR", "List  Price ", "NOTE")])
def test_the_default_text_does_not_depend_on_the_headers_case(header):
    cells = dict(zip(header, ("Red ", "one\r\ntwo", " "), strict=True))
    assert input_of({"": "0"} | cells) == RowInput("Color: Red\nList price: one\ntwo", None)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (r"{title}\n{ BODY }", "a {body}\n\\n"),
        ("{title}\n{Body}", "a {body}\n\\n"),
        (r"{{{title}}}\t\\n\d", "{a {body}}\t\\n\\d"),
        ("{size.cm:>9}!", "7!"),
    ],
)
def test_a_template_only_substitutes(template, text):
    assert input_of({"title": "a {body}", "Body": r"\n", "size.cm:>9": "7"}, input_template=template).text == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_template": "{titel}"}, "--input-template names the column 'titel'.* Did you mean 'Title'"),
        ({"input_template": "{Title.__class__}"}, "which the table lacks"),
        ({"input_template": "{}"}, "Its columns are 'Title', 'id', 'ID', 'Photo'"),
        ({"input_template": "{Id}"}, "could be 'id' or 'ID'"),
        ({"input_template": "{Title"}, "without its partner"),
        ({"input_template": "Title"}, "names no column"),
        ({"image_column": "FOTO"}, "--image-column names the column 'FOTO'.* Did you mean 'Photo'"),
    ],
)
def test_wrong_columns_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        input_of({"Title": "a", "id": "1", "ID": "2", "Photo": ""}, **options)


def test_an_exact_name_is_never_ambiguous():
    assert input_of({"id": "1", "ID": "2"}, input_template="{ID}{id}").text == "21"


def test_a_template_whose_cells_are_empty_gives_no_text():
    assert input_of({"a": " ", "b": "x"}, input_template="Title: {a}") == RowInput("", None)


@pytest.mark.parametrize(
    ("cell", "image"),
    [
        (" photos/a.jpg ", "/shop/photos/a.jpg"),
        ("/b.jpg", "/b.jpg"),
        ("~$a.jpg", "/shop/~$a.jpg"),
        ("data:image/png;base64,AAAA", "data:image/png;base64,AAAA"),
        ("", None),
    ],
)
def test_a_photo_is_found_from_the_tables_folder_and_left_out_of_the_text(cell, image):
    found = input_of({"Photo": cell, "title": "a"}, image_column="photo ", image_folder=Path("/shop"))
    assert found == RowInput("Title: a", image)


def test_rows_sort_by_photo_and_then_by_text():
    rows = [RowInput(text, image) for text in ("b", "ab", "aa") for image in ("1.jpg", None, "2.jpg")]
    rows.sort(key=lambda row: row.prefix_key)
    assert [row.text for row in rows] == ["aa", "ab", "b"] * 3
    assert all(len({row.image for row in rows[start : start + 3]}) == 1 for start in (0, 3, 6))

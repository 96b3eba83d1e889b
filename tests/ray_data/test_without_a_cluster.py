"""What needs no running Ray: refusals, batches, placement, and the classes that Ray makes actors of."""

import io
import socket
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from hybridlm.engine import Options, as_file
from serving.ray_data.batches import cut, with_photos
from serving.table.questionnaire import Questionnaire, RowInput
from tests.photos import data_url, file_bytes, photo
from tests.table.jobs import COLOR, IS_RED, PRICE, SIZE

pytest.importorskip("ray")

from serving.ray_data import AskStage
from serving.ray_data.cluster import Placement
from serving.ray_data.worker import Worker


def test_without_ray_the_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    job.assert_refused("Install hybridlm with its `ray` extra.", "--ray", "local")


@pytest.mark.parametrize("address", ["", "Local", "6379", "localhost", "localhost:port", "localhost:70000", "[::1:80"])
def test_a_malformed_address_is_refused(job, address):
    job.assert_refused("--ray takes local, auto, or the HOST:PORT", "--ray", address)


def test_a_closed_port_and_ray_client_are_refused(job, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        job.assert_refused(f"Cannot reach Ray at {address}: Connection refused.", "--ray", address)
        job.assert_refused("does not run through Ray Client", "--ray", f"ray://{address}")
        monkeypatch.setenv("RAY_ADDRESS", address)
        job.assert_refused(f"Cannot reach Ray at {address}", "--ray", "auto")


@pytest.mark.parametrize(
    ("gpus", "parallel_size", "expected"),
    [([1], 1, (1, 1, 0)), ([0, 8, 4], 1, (12, 1, 0)), ([8, 4], 4, (3, 4, 0)), ([3, 3, 1], 2, (2, 2, 0))],
)
def test_each_engine_gets_its_gpus_in_one_machine(gpus, parallel_size, expected):
    assert Placement.on([{"CPU": 16.0, "GPU": float(count)} for count in gpus], parallel_size) == expected


def test_without_gpus_each_machine_gets_one_engine():
    assert Placement.on([{"memory": 1.0}, {"CPU": 8.0}, {"CPU": 8.0}], 1) == (2, 0, 8)


def test_a_cluster_without_room_is_refused():
    with pytest.raises(ValueError, match=r"tensor_parallel_size=4 needs .* at most 2"):
        Placement.on([{"GPU": 2.0}] * 4, 4)
    with pytest.raises(ValueError, match="no machine that offers a GPU or a CPU"):
        Placement.on([{"memory": 1.0}], 1)


@pytest.mark.parametrize("shares", ["text", "photo"])
def test_rows_with_a_common_prefix_land_in_one_batch(shares):
    groups = [group for group, size in enumerate([3, 7, 1, 5, 8, 2, 6, 6, 4]) for _ in range(size)]
    np.random.default_rng(0).shuffle(groups)
    rows = [
        (i, RowInput(f"{group} " * 150 + str(i), None) if shares == "text" else RowInput(str(i), f"/{group}.png"))
        for i, group in enumerate(groups)
    ]
    rows.sort(key=lambda row: row[1].prefix_key)
    batches = list(cut(rows, 8))
    assert [row for batch in batches for row in batch] == rows and max(map(len, batches)) == 8
    assert sum(len({groups[number] for number, _ in batch}) for batch in batches) == len(set(groups))


def test_batches_are_full_and_read_lazily_when_rows_share_little():
    rows = iter([(i, RowInput(f"Product: {i:03}", None)) for i in range(100)])
    batches = cut(rows, 8)
    assert [len(next(batches)) for _ in range(3)] == [8, 8, 8] and next(rows)[0] == 25


def test_a_batch_is_limited_in_bytes_and_counts_a_photo_once(tmp_path):
    (path := tmp_path / "photo").write_bytes(bytes(600))
    texts = [RowInput(text, None) for text in ("a" * 300, "b" * 300, "c" * 2000, "d" * 500)]
    assert [len(batch) for batch in cut(enumerate(texts + [RowInput("e", str(path))] * 5), 8, 1000)] == [2, 1, 1, 5]


def test_photos_travel_with_their_rows(tmp_path):
    (tmp_path / "a.png").write_bytes(content := file_bytes(photo(8, 8)))
    images = [str(tmp_path / "a.png"), data_url(content), None, str(tmp_path / "b.png")]
    rows = list(enumerate(RowInput("text", image) for image in images))
    *loaded, missing = with_photos(rows, Questionnaire.read([COLOR], ["text"]))
    assert [row.image for _, row in loaded] == [data_url(content, ""), data_url(content, ""), None]
    assert missing.number == 3 and "There is no file" in missing.values[-1]


def test_a_batch_that_has_killed_three_workers_ends_the_job():
    worker = Worker(None, Options(model="demo"), Questionnaire.read([COLOR], ["text"]))
    with pytest.raises(ValueError, match=r"3 workers in turn died .* row 1,234\."):
        worker._answer([(1234, RowInput("text", None))], deaths=3)


@pytest.fixture
def starts(engine, monkeypatch):
    options = []
    monkeypatch.setattr("serving.ray_data.stage.start", lambda given: options.append(given) or engine)
    return options


def test_the_stage_keeps_columns_and_rows_and_the_types_of_its_own(starts):
    table = pa.table(
        {
            "text": ["Color: red\nPrice: $35", None, "Color: blue\nPrice: $12"],
            "id": pa.array([2**63 - 1, None, 3]),
            "amount": [Decimal("1.10"), None, Decimal("2.00")],
            "day": [date(2024, 2, 29), None, None],
            "tags": [["a"], [], None],
        }
    )
    stage = AskStage("demo", [COLOR, PRICE, IS_RED, SIZE], input_template="{Text}", seed=7)
    answered = stage(table)
    assert answered.select(table.column_names).equals(table)
    assert answered["hue"].to_pylist() == ["red", None, "blue"]
    assert answered["cost"].to_pylist() == ["$35", None, "$12"]
    assert [error is not None for error in answered["error"].to_pylist()] == [False, True, False]
    assert stage(table.slice(1, 1)).schema == stage(table.slice(0, 0)).schema == answered.schema
    assert stage({"text": np.array(["Color: green"])})["hue"].to_pylist() == ["green"]  # Ray's default format
    assert [options.seed for options in starts] == [7]


def test_the_stage_refuses_a_wrong_column_before_the_model_loads(starts):
    with pytest.raises(ValueError, match="Did you mean 'text'"):
        AskStage("demo", [COLOR], input_template="{txet}")(pa.table({"text": ["a"]}))
    assert not starts


@pytest.mark.parametrize("form", ["bytes", "pixels", "path"])
def test_the_stage_reads_photos_in_each_form(form, tmp_path, monkeypatch):
    seen = []

    class Answerer:
        def __init__(self, engine, questionnaire):
            pass

        def run(self, rows):
            seen.extend(row.image for _, row in rows)
            raise InterruptedError

    monkeypatch.setattr("serving.ray_data.stage.start", lambda options: None)
    monkeypatch.setattr("serving.ray_data.stage.Answerer", Answerer)
    (image := photo(8, 12)).save(path := tmp_path / "a.png")
    cells = {"bytes": [path.read_bytes()], "pixels": np.asarray(image)[None], "path": [str(path)]}[form]
    with pytest.raises(InterruptedError):
        AskStage("demo", [COLOR], image_column="photo")({"photo": cells})
    assert np.array_equal(Image.open(io.BytesIO(as_file(seen[0]))), image)

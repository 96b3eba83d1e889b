"""The benchmark of narrow products."""

import json

import pytest

from benchmarks import narrow

FLAGS = ["--rows=2", "--shape", "16", "32", "--matrices=2", "--formats=int4", "--repeats=1"]


def test_it_reports_milliseconds_for_one_product(tmp_path, monkeypatch):
    monkeypatch.setattr(narrow, "seconds", lambda run: 0.003 * len(run()))
    narrow.main([*FLAGS, f"--json={tmp_path}/out.json"])
    assert json.loads((tmp_path / "out.json").read_text())["figures"] == {"float32": {"2": 3}, "int4": {"2": 3}}


def test_a_wrong_product_is_not_timed(monkeypatch):
    monkeypatch.setattr(narrow.narrow_matmul, "matmul", lambda x, matrix, backend: 1.01 * x @ matrix.widen().T)
    with pytest.raises(SystemExit, match="The product in int4 disagrees"):
        narrow.main(FLAGS)

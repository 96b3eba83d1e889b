"""`benchmarks.ask` at toy size."""

import json

import pytest

from benchmarks import ask
from tests.demo import LIMIT_FLAGS, demo_llm


def run(tmp_path, measure, *flags):
    ask.main([f"--measures={measure}", "--repeats=1", f"--json={tmp_path}/out.json", *LIMIT_FLAGS, *flags])
    return json.loads((tmp_path / "out.json").read_text())["figures"][measure]


def test_without_sharing_every_question_computes_the_listing_again(tmp_path, monkeypatch):
    monkeypatch.setattr(ask, "start", lambda *_, **__: demo_llm()._core)
    monkeypatch.setattr(ask, "QUESTIONS", ask.QUESTIONS[:3])
    figures = run(tmp_path, "sharing", "--listings=1", "--listing-tokens=60")
    assert 2 * 60 <= figures[ask.APART]["computed_tokens"] - figures[ask.SHARED]["computed_tokens"] < 3 * 60


@pytest.mark.slow
def test_scaling_runs_the_command_on_both_tables(tmp_path):
    assert [each["rows"] for each in run(tmp_path, "scaling", "--rows=2")] == [2, 20]

"""The examples, and those in the docs, print what their comments say."""

import re
from functools import cache
from pathlib import Path

import pytest

import hybridlm

ROOT = Path(__file__).parents[1]
SOURCES = [*sorted((ROOT / "examples").glob("*.py")), ROOT / "docs/scoring.md", ROOT / "docs/structured-outputs.md"]


@pytest.fixture(scope="module")
def shared_llm():
    return cache(hybridlm.LLM)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_it_prints_what_it_says(path, shared_llm, monkeypatch, capsys):
    monkeypatch.setattr(hybridlm, "LLM", shared_llm)
    shared_llm("demo", enforce_eager=True).reset_prefix_cache()
    (code,) = re.findall(r"```python\n(.*?)```", path.read_text(), re.S) or [path.read_text()]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.M) != []

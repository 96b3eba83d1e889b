"""The examples, and those in the docs, print what their comments say."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import hybridlm
from hybridlm import AsyncLLM
from hybridlm.options import Options
from tests.demo import demo_llm

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in ("async", "decisions", "scoring", "structured-outputs")),
]


def code_of(path):
    (code,) = re.findall(r"```python\n(.*?)```", path.read_text(), re.S) or [path.read_text()]
    return code


def promised(code):
    lines = re.findall(r"^# (.*)", code, re.M)
    assert lines
    return lines


@pytest.mark.parametrize("path", [*sorted((ROOT / "examples").glob("*.py")), *PAGES], ids=lambda path: path.name)
def test_it_prints_what_it_says(path, monkeypatch, capsys):
    def shared_llm(model, enforce_eager=False):
        assert model == "demo"
        return demo_llm()

    def shared_async_llm(*arguments, **options):
        return AsyncLLM.around(shared_llm(*arguments, **options)._core)

    monkeypatch.setattr(hybridlm, "LLM", shared_llm)
    monkeypatch.setattr(hybridlm, "AsyncLLM", shared_async_llm)
    exec(code := code_of(path), {})
    assert capsys.readouterr().out.splitlines() == promised(code)


@pytest.mark.slow
def test_the_readme_example_as_a_program_of_its_own():
    """It compiles every program at the default sizes."""
    code = code_of(ROOT / "README.md")
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == promised(code)
    assert "PyTorch" not in done.stderr


def test_the_docs_list_every_option_and_sampling_setting():
    for page, declared in (("options.md", Options), ("python.md", hybridlm.SamplingParams)):
        text = (ROOT / "docs" / page).read_text()
        assert [field.name for field in fields(declared) if f"`{field.name}`" not in text] == []

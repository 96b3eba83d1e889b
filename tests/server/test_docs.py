import re
from argparse import ArgumentParser
from pathlib import Path

import pytest

from serving.server.settings import add_server_flags

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["responses.md", "decisions-api.md", "openai.md", "tools.md", "server.md"])
def test_the_example_prints_what_it_says(server, page, capsys):
    for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S):
        code = code.replace("127.0.0.1:50051", server.target).replace("http://127.0.0.1:8000/v1", server.base_url)
        exec(code.replace('"demo"', '"shop"'), {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.M)


def test_every_flag_and_metric_is_documented(server):
    text = (DOCS / "server.md").read_text() + (DOCS / "gateway.md").read_text()
    parser = ArgumentParser(add_help=False)
    add_server_flags(parser)
    flags = re.findall(r"\[(--[\w-]+)", parser.format_usage())
    metrics = {
        re.sub(r"^hybridlm:|(_total|_bucket|_count|_sum|_created)?( .*)?$", "", m) for m in server.metrics() if ":" in m
    }
    assert [name for name in (*flags, *metrics) if name not in text] == []

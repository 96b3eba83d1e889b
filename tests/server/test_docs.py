import json
import re
from argparse import ArgumentParser
from pathlib import Path

import pytest

from benchmarks import load
from serving.grpc.settings import add_server_flags
from tests.server.support import LIMIT_FLAGS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["server.md", "gateway.md"])
def test_the_example_prints_what_it_says(server, page, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)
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


def test_the_load_benchmark_at_toy_size(tmp_path):
    sizes = ["--requests=6", "--clients=3", "--new-tokens=4", "--repeats=1", "--enforce-eager", *LIMIT_FLAGS]
    load.main(["--model=demo", *sizes, f"--json={tmp_path}/out.json"])
    for row in json.loads((tmp_path / "out.json").read_text())["figures"].values():
        assert row["tokens/s"] > 0
        assert 0 < row["first p50 ms"] <= row["first p99 ms"]
        assert 0 <= row["between p50 ms"] <= row["between p99 ms"]

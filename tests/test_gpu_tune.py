"""`make gpu-tune` at toy size through the interpreter: its search, its trials and their worker."""

import json
import math
from contextlib import closing
from functools import partial

import jax
import pytest

from benchmarks.gpu import tune
from benchmarks.gpu.bench import TOY
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.search import search
from benchmarks.gpu.trial import Trial, workloads
from benchmarks.gpu.worker import Rejected, Worker
from pallas_kernels import tiles
from pallas_kernels.recurrent import pallas_decode
from pallas_kernels.tiles import DecodeTiles

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="toy runs stand in for a GPU"),
    pytest.mark.usefixtures("unoptimized"),
]


def test_tune_writes_a_table_that_the_kernels_can_read(tmp_path):
    table, report, operation = tmp_path / "tiles.json", tmp_path / "report.json", "gated_delta_decode"
    tune.main(["--toy", "--operations", operation, "--table", str(table), "--json", str(report)])

    *kept, added = tiles.read_table(table)
    assert kept == tiles.read_table(tiles.SHIPPED_TABLE)
    assert added == tiles.find([*kept, added], "cpu", "bfloat16", operation) and added.source == "timed"
    tried = json.loads(report.read_text())["figures"][f"{operation} in bfloat16"]
    first, second = tried
    assert first["tiles"] == tiles.choose(DecodeTiles, operation, "bfloat16")._asdict() != second["tiles"]
    assert added.tiles._asdict() == (second if second["ms"] < 0.98 * first["ms"] else first)["tiles"]


def test_a_toy_sweep_leaves_the_shipped_table_alone(capsys):
    with pytest.raises(SystemExit):
        tune.main(["--toy", "--table", str(tiles.SHIPPED_TABLE)])
    assert "do not belong in the table" in capsys.readouterr().err


@pytest.mark.parametrize("operation", tiles.OPERATIONS)
def test_every_operation_has_a_workload_that_takes_the_candidate(operation, monkeypatch):
    candidate = tiles.choose(tiles.OPERATIONS[operation], operation, "bfloat16")._replace(warps=16)
    first, *_ = workloads(TOY, operation, "bfloat16")
    call = partial(first.operation, Variant("pallas", candidate))
    traced = str(jax.make_jaxpr(call)(first.state, *first.operand_sets[0]))
    assert "num_warps=16" in traced and f"name={operation.split('_')[0]}" in traced


def test_a_trial_rejects_tiles_that_do_not_compile_or_are_wrong(monkeypatch):
    trial = Trial(TOY, "gated_delta_decode", "bfloat16")
    with pytest.raises(Rejected, match="does not compile"):
        Trial(TOY._replace(backend="pallas"), "gated_delta_decode", "bfloat16")(DecodeTiles(16, 8, 2))  # on a CPU
    monkeypatch.setattr(pallas_decode, "grid", lambda *_: (1, 2, 1))  # half of the columns
    with pytest.raises(Rejected, match="wrong: The Pallas kernel and XLA differ"):
        trial(DecodeTiles(16, 8, 2))


def test_the_search_steps_over_failures_and_ignores_noise():
    asked = []

    def seconds(candidate):
        asked.append(candidate)
        if candidate.columns == 128:
            return math.inf
        wide_and_many = (candidate.columns, candidate.warps) == (64, 8)  # pays only after the warps have changed
        return (2 if candidate.warps == 8 else 3) - wide_and_many - (0.001 if candidate.row_programs == 8 else 0)

    assert search(DecodeTiles(32, 32, 4), seconds, 60) == DecodeTiles(64, 32, 8)
    assert len(asked) == len(set(asked))
    assert search(DecodeTiles(128, 32, 4), seconds, 1) is None
    assert search(DecodeTiles(128, 32, 4), seconds, 2) == DecodeTiles(16, 32, 4)


def test_the_worker_outlives_a_crash_and_a_hang():
    # The trial is `eval`, and a candidate its text, so that the worker's process imports no JAX.
    with closing(Worker(partial(eval, "eval"), timeout=60)) as worker:
        own_id = "__import__('os').getpid()"
        first = worker(own_id)
        with pytest.raises(Rejected, match="too large"):
            worker("exec('from benchmarks.gpu.worker import Rejected; raise Rejected(\"too large\")')")
        assert worker(own_id) == first
        with pytest.raises(Rejected, match="ended its process with status 3"):
            worker("__import__('os')._exit(3)")
        assert worker(own_id) != first
    with closing(Worker(partial(eval, "eval"), timeout=0.1)) as worker, pytest.raises(Rejected, match="no result in"):
        worker("__import__('time').sleep(600)")

"""`make gpu-check` and `make gpu-tune` at toy size through the interpreter, and the guards around their timing."""

import json
import math
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from benchmarks.gpu import check, checkpoints, scan, tune, workload
from benchmarks.gpu.agreement import Disagreement, require_close
from benchmarks.gpu.bench import TOY
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row, format_row
from benchmarks.gpu.search import search
from benchmarks.gpu.trial import Trial, workloads
from benchmarks.gpu.worker import Rejected, Worker
from hybridlm import LLM
from pallas_kernels import tiles
from pallas_kernels.recurrent import pallas_decode
from pallas_kernels.tiles import DecodeTiles

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="toy runs stand in for a GPU"),
    pytest.mark.usefixtures("unoptimized"),
]


@pytest.fixture(scope="module", autouse=True)
def toy_engines():
    """The whole-model measures of every test here get the same two engines."""
    engines = Engines(TOY, "4B", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "Engines", lambda *_: engines)
        yield engines


def fake_peer(folder, program):
    """In place of the peer's Python. The real library needs torch, which the tests do without."""
    path = folder / "python"
    path.write_text(f"#!{sys.executable}\n{program}")
    path.chmod(0o755)
    return str(path)


def test_check_prints_and_writes_every_row(tmp_path, capfd):
    (tmp_path / "test_numbers.py").write_text("def test_sum(): assert 1 + 1 == 2")
    absent = fake_peer(tmp_path, "print('null')")
    path = tmp_path / "new" / "report.json"
    check.main(["--toy", "--tests", str(tmp_path), "--peer-python", absent, "--json", str(path)])

    report, printed = json.loads(path.read_text()), capfd.readouterr().out
    rows = report["figures"]["rows"]
    assert "1 passed" in printed and "the times mean nothing" in printed
    assert report["hardware"] and report["versions"]["jax"] == jax.__version__
    assert {name: [(row["must_reach"], row["aim"]) for row in group] for name, group in rows.items()} == {
        "scan": [(1, None), (None, None)] * 2,
        "checkpoints": [(15, 5)],
        "tree": [(7.6, 15)],
        "bandwidth": [(70, 85)] * 2,
        "replay": [(1.15, 1.3)],
        "sharing": [(90, 98)],
    }
    for row in (row for group in rows.values() for row in group):
        assert row["measure"] in printed and row["verdict"] is None
        if "against flash-linear-attention" in row["measure"]:
            assert (row["value"], row["note"]) == (None, "flash-linear-attention is not installed")
        else:
            assert math.isfinite(row["value"])

    (cut,), (tree,), (decode, attention), (replay,), (sharing,) = (rows[name] for name in check.MEASURES[1:])

    def ratio(row, above, below):
        return row["details"][above] / row["details"][below]

    assert cut["value"] == pytest.approx(100 * ratio(cut, "with_ms", "without_ms") - 100)
    assert tree["value"] == pytest.approx(ratio(tree, "separate_calls_ms", "one_call_ms"))
    assert replay["value"] == pytest.approx(ratio(replay, "plain_ms", "replay_ms"))
    assert (sharing["details"]["with_tokens"], sharing["details"]["without_tokens"]) == (64, 144)
    assert sharing["value"] == pytest.approx(100 * ratio(sharing, "without_ms", "with_ms") * 64 / 144)
    # For each of 4 rows: states in and out, q and k, v and the output, two gates, a slot.
    assert decode["details"]["bytes"] == 4 * (2 * 2 * 32 * 32 * 4 + 2 * 32 * 2 + 2 * 2 * 32 * 2 + 2 * 2 * 4 + 4)
    # For each of 4 rows: 40 keys, values and pages, q and the output, a row and a length.
    assert attention["details"]["bytes"] == 4 * (40 * (2 * 32 * 2 + 4) + 2 * 2 * 32 * 2 + 2 * 4)
    peak = decode["details"]["bandwidth_bytes_per_second"]
    assert decode["value"] == pytest.approx(100 * 1000 * ratio(decode, "bytes", "ms") / peak)


@pytest.mark.parametrize("command", [check, tune])
def test_without_a_gpu_they_stop(command):
    with pytest.raises(SystemExit, match=r"needs an NVIDIA GPU.*--toy"):
        command.main([])


def test_a_failed_test_stops_the_check(tmp_path):
    (tmp_path / "test_numbers.py").write_text("def test_sum(): assert 1 + 1 == 3")
    with pytest.raises(SystemExit, match="nothing was timed"):
        check.main(["--toy", "--tests", str(tmp_path), "--json", str(tmp_path / "report.json")])
    assert not (tmp_path / "report.json").exists()


def test_a_wrong_kernel_is_not_timed_and_fails_the_check(tmp_path, monkeypatch):
    real = workload.run

    def spoil_pool(operation, variant, state, sets):
        outs, state = real(operation, variant, state, sets)
        return outs, state if variant.backend == "xla" else (1.02 * state[0],)

    monkeypatch.setattr(workload, "run", spoil_pool)
    path = tmp_path / "report.json"
    with pytest.raises(SystemExit, match=r"`checkpoints` failed. Disagreement.*\n.*`bandwidth` failed. Disagreement"):
        check.main(["--toy", "--tests", "--measures", "checkpoints", "bandwidth", "--json", str(path)])
    assert json.loads(path.read_text())["figures"]["rows"] == {"checkpoints": [], "bandwidth": []}


@pytest.mark.parametrize("measure", ["replay", "sharing"])
def test_a_wrong_engine_is_not_timed_and_fails_the_check(tmp_path, monkeypatch, measure):
    generate, calls = LLM.generate, []

    def wrong_the_second_time(llm, *arguments, **keywords):
        calls.append(results := generate(llm, *arguments, **keywords))
        if len(calls) == 2:
            entry = results[-1].outputs[0].logprobs[0]
            entry.update({token: replace(each, logprob=each.logprob - 0.5) for token, each in entry.items()})
        return results

    monkeypatch.setattr(LLM, "generate", wrong_the_second_time)
    path = tmp_path / "report.json"
    with pytest.raises(SystemExit, match=f"`{measure}` failed. Disagreement"):
        check.main(["--toy", "--tests", "--measures", measure, "--json", str(path)])
    assert (json.loads(path.read_text())["figures"]["rows"], len(calls)) == ({measure: []}, 2)


def test_nan_never_agrees():
    with pytest.raises(Disagreement, match="differ by nan"):
        require_close("They", np.float32([1, np.nan]), np.float32([1, np.nan]), "bfloat16")


# The recurrence token by token, from the arrays as flash-linear-attention takes them.
PEER = """
import json, sys
import numpy as np
print('{"peer": "1"}', flush=True)
for request in map(json.loads, sys.stdin):
    if "inputs" in request:
        arrays = np.load(request["inputs"])
        q, k, v, log_gate, beta = (arrays[name][0].swapaxes(0, 1) for name in ("q", "k", "v", "log_gate", "beta"))
        state, out = arrays["state"], np.empty_like(v)
        for t in range(len(v)):
            state = state * np.exp(log_gate[t])[..., None, None]
            update = beta[t][..., None] * (v[t] - (k[t][..., None] * state).sum(2))
            state = state + k[t][..., None] * update[:, :, None]
            out[t] = (q[t][..., None] * state).sum(2)
        np.savez(request["results"], out=FACTOR * out.swapaxes(0, 1), state=state)
    print(0.002, flush=True)
"""


@pytest.mark.parametrize(
    ("program", "note"),
    [
        (PEER.replace("FACTOR", "1"), "against 2.000 ms (peer 1)"),
        (PEER.replace("FACTOR", "1.02"), "flash-linear-attention and XLA differ by"),
        ("import no_such_library", "failed with status 1: ModuleNotFoundError"),
    ],
    ids=["right", "wrong", "broken"],
)
def test_the_peer_is_timed_only_if_it_runs_and_agrees(tmp_path, program, note):
    rows = list(scan.measure(TOY, fake_peer(tmp_path, program)))
    for against, ours in (rows[:2], rows[2:]):
        assert note in against.note
        assert against.value == (pytest.approx(2 / ours.value) if "against" in note else None)


def test_checkpoints_fall_at_odd_positions():
    segments = checkpoints.with_checkpoints(8192, 16)
    assert [segment.start % 2 for segment in segments] == [0] + [1] * 16
    assert len({segment.write_slot for segment in segments}) == 17


@pytest.mark.parametrize(
    ("value", "targets", "verdict"),
    [
        (90, (70, 85), "aim met"),
        (70, (70, 85), "reached"),
        (69, (70, 85), "MISSED"),
        (4, (15, 5), "aim met"),
        (5, (15, 5), "reached"),
        (15, (15, 5), "MISSED"),
    ],
)
def test_verdicts(value, targets, verdict):
    row = Row("measure", value, "%", *targets, "note", {}, lower_is_better=targets[1] < targets[0])
    assert verdict in format_row(row, judged=True) and verdict not in format_row(row, judged=False)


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

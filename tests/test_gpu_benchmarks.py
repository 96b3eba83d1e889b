"""`make gpu-check` at toy size through the interpreter, and the guards around its timing."""

import json
import math
import sys
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks.gpu import (
    answers,
    catalogue,
    check,
    checkpoints,
    models,
    sampling,
    scan,
    shared_prefix,
    speculation,
    steps,
    tune,
    workload,
)
from benchmarks.gpu.agreement import Disagreement, require_close
from benchmarks.gpu.bench import TOY, Bench
from benchmarks.gpu.decoding import distinct_prompts
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row, format_row
from benchmarks.shapes import SHAPES
from hybridlm import LLM, SamplingParams
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import size_in_bytes
from hybridlm.options import Options
from hybridlm.runner.device import Device
from hybridlm.runner.programs import pool_sizes
from hybridlm.runner.sizing import fit_limits, pool_bytes
from hybridlm.runner.verifier import Verifier
from tests.engine.support import released_shapes
from tests.grid import grid

XLA = {"kernel_backend": "xla"}

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="toy runs stand in for a GPU"),
    pytest.mark.usefixtures("unoptimized"),
]


@pytest.fixture(scope="module")
def engines():
    """The quick tests share three, on the XLA back end, which compiles in half the time. The slow test has all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.gpu.engines.LLM", lambda *model, **options: LLM(*model, **options | XLA))
        patch.setattr(Engines, "without_replay", property(lambda engines: engines.plain))
        patch.setattr(Engines, "short_xla", property(lambda engines: engines.short))
        patch.setattr(Engines, "default_sized", property(lambda engines: engines.short))
        yield Engines(TOY, "4B", None)


@pytest.fixture
def measure(engines):
    """Runs a measure's parts in this process, and returns their rows."""

    def run(name, *flags):
        parts = catalogue.list_parts(TOY, engines, check.parse(["--toy", *flags]))
        rows = [row for part, rows in parts.items() if part.measure == name for row in rows()]
        assert rows and all(row.value is None or math.isfinite(row.value) for row in rows)
        return rows

    return run


def ratio(row, above, below):
    return row.details[above] / row.details[below]


def share_of_bandwidth(row):
    return pytest.approx(100 * 1000 * ratio(row, "bytes", "ms") / row.details["bandwidth_bytes_per_second"])


def targets(rows):
    return [(row.must_reach, row.aim) for row in rows]


def fake_peer(folder, program):
    """In place of the peer's Python. The real library needs torch, which the tests do without."""
    path = folder / "python"
    path.write_text(f"#!{sys.executable}\n{program}")
    path.chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_the_command_starts_a_default_engine_and_saves_its_rows(tmp_path, capfd):
    path = tmp_path / "new" / "report.json"
    check.main(["--toy", "--measures", "start", "background", "--tests", "--json", str(path)])

    report, printed = json.loads(path.read_text()), capfd.readouterr().out
    assert "the times mean nothing" in printed
    assert report["hardware"] and report["versions"]["jax"] == jax.__version__
    seconds, programs, longest = rows = [row for group in report["figures"]["rows"].values() for row in group]
    assert all(row["measure"] in printed and row["verdict"] is None for row in rows)
    assert seconds["value"] > 0 and 3 <= programs["value"] < programs["must_reach"]
    assert seconds["details"]["max_num_seqs"] == 32 and longest["value"] > longest["details"]["median_ms"]


def test_each_file_of_tests_is_a_part(tmp_path, engines):
    (tmp_path / "test_right.py").write_text("def test_sum(): assert 1 + 1 == 2")
    (tmp_path / "test_wrong.py").write_text("def test_product(): assert 1 * 1 == 2")
    arguments = check.parse(["--tests", str(tmp_path)])
    *_, right, wrong = catalogue.list_parts(TOY, engines, arguments).values()
    assert [row.value for row in right()] == [1] and "parity" not in arguments.measures
    with pytest.raises(Disagreement, match="1 of 1 tests failed, first test_product"):
        list(wrong())


@pytest.mark.slow
def test_the_whole_check_ends_in_several_runs(tmp_path):
    path = tmp_path / "report.json"
    flags = ["--toy", "--measures", *check.MEASURES, "--tests", "tests/kernels/test_gates.py", "--json", str(path)]
    check.main([*flags, "--seconds", "30"])
    assert "tests" not in json.loads(path.read_text())["figures"]["rows"]
    check.main([*flags, "--row-seconds", "900"])
    report = json.loads(path.read_text())
    assert {part["state"] for part in report["parts"].values()} == {"done"}
    assert {name for name, rows in report["figures"]["rows"].items() if rows} == {*check.MEASURES, "tests"}


def test_the_most_telling_parts_come_first_and_the_tests_last():
    parts = list(catalogue.list_parts(Bench(), Engines(Bench(), "4B", None), check.parse([])))
    assert list(dict.fromkeys(part.measure for part in parts)) == [*check.MEASURES, "tests"]
    assert check.MEASURES[:4] == ("start", "background", "agreement", "parity")
    assert len({part.name for part in parts}) == len(parts)
    assert {"tests tests/kernels/test_recurrent.py", "tests tests/engine/test_parity.py"} < {p.name for p in parts}
    assert (tuple(SHAPES), Bench().batch) == (check.MODELS, check.LEAST_STEP_TOKENS)


@pytest.mark.parametrize("shape", check.MODELS)
def test_the_whole_models_of_each_stage_fit_a_card_of_80_gb(shape):
    engines = Engines(Bench(), shape, None)
    whole = [engines.plain_options, engines.drafting_options]
    for stage in (whole, [engines.replay_options(replay=replay) for replay in (False, True)]):
        model, free = engines.shapes, int(0.95 * 85e9) - Bench().copy_bytes
        for keywords in stage:
            options = Options(model="any", max_num_batched_tokens=8192, **keywords)
            limits = fit_limits(options, model, Device("H100", True, int(85e9), free))
            assert limits.kv_cache_tokens == options.kv_cache_tokens
            free -= size_in_bytes(model) + pool_bytes(model, pool_sizes(limits)) + 2**30  # with the sampler's tables
        assert free > 0


def test_the_sparse_shape_is_the_released_one():
    with models.model_folder(models.SPARSE, toy=False) as folder:
        assert ModelFiles(folder, None).config == released_shapes("Qwen/Qwen3.5-35B-A3B", "bfloat16")[0].config


def test_the_kernels_rows(measure, tmp_path):
    (cut,), (tree,), (decode, attention) = measure("checkpoints"), measure("tree"), measure("bandwidth")
    assert targets([cut, tree, decode, attention]) == [(15, 5), (7.6, 15), (70, 85), (70, 85)]
    assert tree.value == pytest.approx(ratio(tree, "separate_calls_ms", "one_call_ms"))
    assert cut.value == pytest.approx(100 * ratio(cut, "with_ms", "without_ms") - 100)
    # For each of 4 rows: states in and out, q and k, v and the output, two gates, a slot.
    assert decode.details["bytes"] == 4 * (2 * 2 * 32 * 32 * 4 + 2 * 32 * 2 + 2 * 2 * 32 * 2 + 2 * 2 * 4 + 4)
    # For each of 4 rows: 40 keys, values and pages, q and the output, a row and a length.
    assert attention.details["bytes"] == 4 * (40 * (2 * 32 * 2 + 4) + 2 * 2 * 32 * 2 + 2 * 4)
    assert decode.value == share_of_bandwidth(decode)

    *_, against, _, memory = rows = measure("scan", "--peer-python", fake_peer(tmp_path, "print('null')"))
    assert targets(rows) == [(1, None), (None, None), (None, None)] * 2
    assert (against.value, against.note) == (None, "flash-linear-attention is not installed")
    # For each of 128 tokens: q and k, v and the output, two gates. For each of 2 sequences: states in and out.
    least = 128 * (2 * 32 * 2 + 2 * 2 * 32 * 2 + 2 * 2 * 4) + 2 * 2 * 2 * 32 * 32 * 4
    assert memory.details["bytes"] > memory.details["least_bytes"] == least
    assert memory.value == share_of_bandwidth(memory)


@pytest.mark.slow
def test_the_experts_rows(measure):
    decode, prefill = measure("experts")
    # Two experts and the shared one, the router, and the shared one's gate.
    assert decode.details["bytes"] == 2 * (3 * 3 * 32 * 32 + 2 * 32 + 32)
    assert (decode.value, prefill.details["operations"]) == (share_of_bandwidth(decode), 2 * 16 * 2 * 3 * 32 * 32)


@pytest.mark.slow
def test_the_narrow_rows(measure):
    fp8, int4, int8, *others, pages = rows = measure("narrow")
    assert targets(rows) == [(1.6, None), *[(None, None)] * (len(rows) - 1)] and len(others) == 2 + 2 * 3
    assert [row.value for row in rows] == [pytest.approx(ratio(row, "wide_ms", "ms")) for row in rows]
    assert all(ratio(row, "bytes", "wide_bytes") < 1 for row in rows) and ratio(pages, "bytes", "wide_bytes") == 0.5
    assert max(int4.details["bytes"], int8.details["bytes"]) < fp8.details["bytes"]


def test_the_whole_models_rows(measure):
    (replay,), (sharing,), (one, four) = measure("replay"), measure("sharing"), measure("steps")
    assert targets([replay, sharing, one, four]) == [(1.15, 1.3), (90, 98), (75, None), (75, None)]
    assert replay.value == pytest.approx(ratio(replay, "plain_ms", "replay_ms"))
    assert (sharing.details["with_tokens"], sharing.details["without_tokens"]) == (64, 144)
    assert sharing.value == pytest.approx(100 * ratio(sharing, "without_ms", "with_ms") * 64 / 144)
    # The timed steps draw the third and the fourth token, after prompts of 8.
    assert (one.details["context"], four.value) == (10.5, share_of_bandwidth(four))

    _, *others = measure("sampling")
    assert [row.value for row in others] == [pytest.approx(100 * ratio(row, "ms", "greedy_ms") - 100) for row in others]


@pytest.mark.slow
def test_the_speculation_rows_run_the_draft_layer_at_a_realistic_acceptance(measure, engines):
    one, four = rows = measure("speculation")
    assert targets(rows) == [(1.9, None), (None, 1.9)]
    assert [row.value for row in rows] == [pytest.approx(ratio(row, "plain_ms", "drafting_ms")) for row in rows]
    assert 2.4 <= one.details["tokens_per_step"] <= 3.8 and four.details["tokens_per_step"] > 2
    stats, compiler = engines.drafting.stats(), engines.drafting._core.runner.compiler
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert "draft" in (program.kind for program in compiler._compiled)


@pytest.mark.parametrize("best", [0.1, 1.5, 300])
def test_the_temperature_for_three_tokens_a_step_is_found(monkeypatch, best):
    def decode(bench, engines, llm, batch, temperature):
        return speculation.Decoded(1, 1 + 4 * temperature / (temperature + best), [])

    monkeypatch.setattr(speculation, "_decode", decode)
    assert speculation._find_temperature(TOY, SimpleNamespace(drafting=None)) == pytest.approx(best, rel=0.11)


@pytest.mark.slow
def test_speculation_gets_no_figure_at_another_acceptance_or_with_a_wrong_state(engines, monkeypatch):
    monkeypatch.setattr(speculation, "_find_temperature", lambda *_: 1e-3)
    (row,) = speculation.measure(TOY, engines, 1)
    assert row.value is None and row.details["tokens_per_step"] < 2.4

    monkeypatch.setattr(speculation, "_find_temperature", lambda *_: 1e3)
    monkeypatch.setattr(speculation, "TOLERANCE", 0.02)  # the toy model's tokens are all about as likely
    list(speculation.measure(TOY, engines, 1))
    monkeypatch.setattr(Verifier, "commit", lambda *_: None)
    with pytest.raises(Disagreement, match="Speculation and a plain prefill differ"):
        list(speculation.measure(TOY, engines, 1))


def test_the_shared_prefix_rows_differ_only_in_their_groups(engines, monkeypatch):
    runner, groups = engines.plain._core.runner, []
    dispatch = runner.dispatch

    def record(plan, *rest):
        if len(plan.decodes) == 4:
            groups.append([(len(group.queries), group.first, group.stop) for group in plan.groups])
        return dispatch(plan, *rest)

    monkeypatch.setattr(runner, "dispatch", record)
    (whole,) = shared_prefix.measure_steps(TOY, engines)
    assert [each for each, _ in groupby(groups)] == [[(4, 0, 128)], []]
    assert whole.must_reach == 3
    assert whole.value == pytest.approx(ratio(whole, "ungrouped_ms", "grouped_ms"))


def test_the_bytes_of_a_step_of_the_4b():
    state = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    model, keys_and_values = Engines(Bench(), "4B", None).shapes, 8 * 2 * 4 * 256 * 2
    assert steps.step_bytes(model, 64, 1000) == size_in_bytes(model) + 64 * (2 * state + 1000 * keys_and_values)


def test_the_short_models_rows(measure):
    (agreement,), (*copies, load) = measure("agreement"), measure("host-tier")
    assert agreement.value < agreement.must_reach
    assert [row.measure for row in copies] == ["Copies to pinned host memory", "Copies from pinned host memory"]
    assert load.details["host_hit_tokens"] >= 94


@pytest.mark.slow
def test_the_rows_with_a_photo(measure):
    (photo,), (sizing,) = measure("vision"), measure("sizing")
    assert (photo.details["tokens"], sizing.value, sizing.must_reach) == (3 + 2 * 3, 4, 4)


def test_the_rows_of_a_start(measure, engines, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.engines.open_default", lambda *_: engines.short)
    compiled = engines.short.stats().compilations
    (seconds, programs), (longest,) = measure("start"), measure("background")
    assert (seconds.details["kv_cache_tokens"], programs.value) == (128, compiled)
    assert [programs._replace(value=count).verdict() for count in (12, 13)] == ["reached", "MISSED"]
    assert longest.value > longest.details["median_ms"]


def test_without_a_gpu_they_stop(tmp_path):
    for command in (check, tune):
        with pytest.raises(SystemExit, match=r"needs an NVIDIA GPU.*--toy"):
            command.main(["--json", str(tmp_path / "report.json")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["checkpoints", "bandwidth"])
def test_a_wrong_kernel_is_not_timed(measure, monkeypatch, name):
    real = workload.run

    def spoil_pool(operation, variant, state, sets):
        outs, state = real(operation, variant, state, sets)
        return outs, state if variant.backend == "xla" else (1.02 * state[0],)

    monkeypatch.setattr(workload, "run", spoil_pool)
    with pytest.raises(Disagreement, match="The Pallas kernel and XLA differ"):
        measure(name)


@pytest.mark.parametrize(
    ("name", "call"), grid([("replay", 2), ("sharing", 2), ("agreement", 2), ("host-tier", 3)], [("vision", 2)])
)
def test_a_wrong_engine_is_not_timed(measure, monkeypatch, name, call):
    generate, calls = LLM.generate, []

    def wrong_once(llm, *arguments, **keywords):
        calls.append(results := generate(llm, *arguments, **keywords))
        if len(calls) == call:
            entry = results[-1].outputs[0].logprobs[0]
            entry.update({token: replace(each, logprob=each.logprob - 0.5) for token, each in entry.items()})
        return results

    monkeypatch.setattr(LLM, "generate", wrong_once)
    with pytest.raises(Disagreement):
        measure(name)
    assert len(calls) == call


def test_answers_to_other_prompts_disagree_however_close_their_values(engines):
    one, other = answers.answer(engines.plain, distinct_prompts(2, 8))
    with pytest.raises(Disagreement):
        answers.largest_difference("They", [one], [other])
    answers.require_greedy(engines.plain, one)
    one.outputs[0].token_ids[-1] = list(one.outputs[0].logprobs[-1])[-1]  # the twentieth best
    with pytest.raises(Disagreement, match="Decode and prefill disagree"):
        answers.require_greedy(engines.plain, one)


@pytest.mark.parametrize(
    ("settings", "truncated", "fault"),
    [
        ({"temperature": 0.7, "top_k": 20}, True, "its settings exclude"),
        ({"temperature": 0.7, "top_p": 0.8}, True, "its settings exclude"),
        ({"temperature": 0.7, "top_k": 2}, False, "its settings exclude"),
        ({"temperature": 0}, True, "took the likeliest"),
    ],
)
def test_a_sampler_that_drops_a_setting_is_noticed(engines, settings, truncated, fault):
    params = SamplingParams(max_tokens=12, logprobs=20, seed=1, **settings)
    with pytest.raises(Disagreement, match=fault):
        sampling.require_obeyed(engines.plain.generate(distinct_prompts(4, 8), params), truncated=truncated)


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
    for shape in TOY.scans:
        against, ours, _ = scan.measure(TOY, fake_peer(tmp_path, program), *shape)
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

"""The CPU benchmarks at toy size. Their clock counts the engines' work, so every figure is known beforehand."""

import json
import os
import threading
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import jax
import pytest

from benchmarks import buckets, common, decode, fan_out, host, load, prefill, roofline, scaling, shared_prefix, startup
from benchmarks.peers.peer import Group
from benchmarks.race import Referee
from benchmarks.shapes import write_config
from benchmarks.speculation import __main__ as speculation
from benchmarks.speculation.cases import CASES
from benchmarks.speculation.lookup import drafted_shares
from benchmarks.speculation.passages import COPY, EDIT
from benchmarks.work import attention_operations, decode_bytes, prefill_operations
from hybridlm import LLM
from hybridlm.loading.model_files import DEMO_FOLDER, ModelFiles
from hybridlm.models.decoder import Decoder
from hybridlm.runner.runner import Runner
from hybridlm.runner.verifier import Verifier
from tests.demo import LIMIT_FLAGS, LIMITS, demo_llm

TOKEN_MS, STEP_MS = 1, 10
"""What the clock charges for a prompt token that is computed, and for a step."""
READING_SECONDS = 1e-9
"""It also moves on at each reading, so that no interval is empty."""
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}  # the least to compile
FLAGS = {
    fan_out: ("--listing-tokens=50", "--questions=3", "--new-tokens=4", "--enforce-eager", *LIMIT_FLAGS),
    roofline: ("--prompt-tokens=64", "--decode-steps=2", "--probe-size=16", *LIMIT_FLAGS),
    prefill: ("--short=64", "--long=128", "--every=32", "--pairs=2", *LIMIT_FLAGS),
    host: ("--requests=4", "--steps=2", "--load-format=dummy", f"--hf-overrides={json.dumps(ONE_LAYER)}"),
    buckets: ("--sizes", "64", "32", *LIMIT_FLAGS),
}


def about(value):
    return pytest.approx(value, rel=1e-4, abs=1e-6)


def demo_decoder():
    return Decoder(ModelFiles(DEMO_FOLDER, None).config, "float32")


@pytest.fixture(scope="module")
def open_llm():
    """One engine for each set of options."""
    opened = {}

    def open_llm(**options):
        if options == {"model": "demo", "enforce_eager": True, "compile_in_background": False, **LIMITS}:
            return demo_llm()
        if (key := json.dumps(options, sort_keys=True)) not in opened:
            opened[key] = LLM(**options)
        return opened[key]

    return open_llm


@pytest.fixture
def engines(open_llm, monkeypatch):
    """Those that a benchmark has opened."""
    engines, readings = [], count()

    def record(**options):
        engines.append(open_llm(**options))
        return engines[-1]

    def now():
        ms = sum(TOKEN_MS * stats.prefill_tokens + STEP_MS * stats.steps for stats in map(LLM.stats, engines))
        return ms / 1000 + READING_SECONDS * next(readings)

    for module in ("common", "work", "fan_out"):
        monkeypatch.setattr(f"benchmarks.{module}.LLM", record)
    for module in ("timing", "race", "speculation.comparison"):
        monkeypatch.setattr(f"benchmarks.{module}.time", SimpleNamespace(perf_counter=now))
    return engines


@pytest.fixture
def run(tmp_path, engines):
    def run(benchmark, *flags):
        benchmark.main(["--model=demo", "--repeats=1", f"--json={tmp_path}/out.json", *flags])
        report = json.loads((tmp_path / "out.json").read_text())
        assert report["hardware"] and report["versions"]["jax"] == jax.__version__
        return report["figures"]

    return run


@pytest.mark.parametrize(
    ("benchmark", "flags"),
    [
        (fan_out, ()),
        (roofline, ()),
        (buckets, ()),
        (host, ()),
        (prefill, ["--measures=checkpoints"]),
        (prefill, ["--measures=length"]),
    ],
    ids=["fan_out", "roofline", "buckets", "host", "checkpoints", "length"],
)
def test_an_engine_whose_answers_drift_gets_no_report(run, tmp_path, monkeypatch, benchmark, flags):
    generate, calls = LLM.generate, count(1)

    def drifting(*arguments, **keywords):
        results, error = generate(*arguments, **keywords), 0.002 * next(calls)
        for entry in (entry for result in results for entry in result.outputs[0].logprobs):
            entry.update({token: replace(each, logprob=each.logprob - error) for token, each in entry.items()})
        return results

    monkeypatch.setattr(LLM, "generate", drifting)
    with pytest.raises(SystemExit, match="disagree"):
        run(benchmark, *FLAGS[benchmark], *flags)
    assert not (tmp_path / "out.json").exists()


@pytest.mark.usefixtures("unoptimized")
def test_shared_prefix_times_one_step_and_only_the_suffixes(run):
    model = "--load-format=dummy", f"--hf-overrides={json.dumps(ONE_LAYER)}"
    figures = run(shared_prefix, "--rows=4", "--prefix-tokens=100", "--steps=2", "--max-num-batched-tokens=64", *model)
    assert list(figures["decode step"].values()) == about([STEP_MS] * 3)
    # With no recurrent layer, the first token of each suffix is a hit too.
    assert list(figures["suffixes of 8 tokens"].values()) == about([STEP_MS + 4 * 7 * TOKEN_MS] * 3)


def test_fan_out_times_whole_cold_runs(run):
    figures = run(fan_out, *FLAGS[fan_out], "--repeats=2", "--slow-repeats=1")
    assert {name: (each["prefill_tokens"], len(each["runs"])) for name, each in figures.items()} == {
        "with sharing": (2 * (50 + 3 * 24), 2),
        "without sharing": (2 * 3 * (50 + 24), 1),
    }
    for figure in figures.values():
        assert figure["runs"] == about([figure["seconds"]] * len(figure["runs"]))
        steps = (1000 * figure["seconds"] - TOKEN_MS * figure["prefill_tokens"]) / STEP_MS
        assert 3 + figure["prefill_tokens"] // 64 <= steps == about(round(steps))
        assert figure["largest_difference"] <= 1e-3


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("echo {}; while read -r _; do echo '[[[1, -99]], [[1, -99]]]'; done", '"transformers" disagree'),
        ("exit 1", "needs torch and transformers"),
    ],
)
def test_a_peer_that_disagrees_or_fails_is_not_timed(run, tmp_path, program, message):
    peer = tmp_path / "python"
    peer.write_text(f"#!/bin/sh\n{program}\n")
    peer.chmod(0o755)
    with pytest.raises(SystemExit, match=message):
        run(fan_out, *FLAGS[fan_out], f"--transformers={peer}")
    assert not (tmp_path / "out.json").exists()


def test_a_rounding_peer_is_held_to_our_log_probability_of_each_of_its_own_tokens():
    ours = {1: -1.0, 2: -1.1, 3: -4.0}
    llm = SimpleNamespace(
        score=lambda _, answers: [SimpleNamespace(token_logprobs=[ours[each] for each in answers[0]])]
    )

    def race(answer):
        contenders = {"ours": lambda *_: [[(1, -1.0), (1, -1.0)]], "peer": lambda *_: [answer]}
        return Referee(llm, 1e-3, {"peer": 0.2}).race(contenders, dict.fromkeys(contenders, 1), [Group([7], [[8]])], 2)

    assert race([(2, -1.0), (1, -1.0)])["peer"].difference == pytest.approx(0.1)
    with pytest.raises(SystemExit, match="disagree"):
        race([(2, -1.0), (3, -1.0)])  # its best values are ours, but its second token is unlikely
    with pytest.raises(SystemExit, match="1 tokens"):
        race([(1, -1.0)])


def test_a_race_warms_every_quick_engine_with_the_whole_workload():
    asked = {"ours": [], "peer": [], "slow": [], "often": []}

    def answer(name, groups, _new_tokens):
        asked[name].append(sum(len(group.questions) for group in groups))
        return [[(1, -1.0)]] * asked[name][-1]

    contenders, groups = {name: partial(answer, name) for name in asked}, [Group([7], [[8], [9], [10]])] * 2
    results = Referee(None, 1e-3, {}).race(contenders, {"ours": 2, "peer": 2, "slow": 1, "often": 3}, groups, 1)
    assert asked == {"ours": [6, 6, 6], "peer": [6, 6, 6], "slow": [2, 6], "often": [6, 6, 6, 6]}
    assert [len(result.runs) for result in results.values()] == [2, 2, 1, 3]


def test_answers_are_compared_up_to_a_tie():
    common.check_answers([[(1, -1.0), (2, -1.0)]], [[(3, -1.0), (2, -5.0)]], 1e-3)
    for other in (-1.01, float("nan")):
        with pytest.raises(SystemExit, match="disagree"):
            common.check_answers([[(1, -1.0), (2, -1.0)]], [[(1, -1.0), (2, other)]], 1e-3)


@pytest.mark.slow
def test_decode_times_single_steps_with_replay_and_without(run):
    figures = run(decode, "--batches=2", "--max-num-batched-tokens=4")
    assert figures == {"2": about({"plain_ms": STEP_MS, "replay_ms": STEP_MS})}


@pytest.mark.slow
def test_speculation_counts_the_steps_after_the_first_token(run):
    cases = "shape-right", "shape-wrong", "demo-tool-calls", "lookup"
    sizes = "--new-tokens=41", "--chats=1", "--contexts", "8", "64", "--max-num-seqs=1", "--max-num-batched-tokens=64"
    right, wrong, chats, lookup = run(speculation, "--cases", *cases, *sizes).values()
    assert (right["tokens"], right["plain_ms"]) == (40, pytest.approx(STEP_MS, rel=0.06))
    assert right["accepted"] == right["drafted"] == 40 - 40 / right["tokens_per_step"] >= 31
    assert right["speed_up"] == about(right["plain_ms"] / right["speculating_ms"])
    assert right["speed_up"] > right["speed_up_with_prefill"] > 1
    assert wrong["accepted"] <= 4 and wrong["tokens_per_step"] < 1.15
    assert chats["tokens_per_step"] > 2 and chats["note"].startswith("1 of 1 held-out chats")
    assert list(lookup) == ["8", "64"]


@pytest.mark.slow
def test_speculation_that_changes_an_answer_gets_no_report(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Verifier, "commit", lambda *_: None)
    with pytest.raises(SystemExit, match="The two engines disagree"):
        run(speculation, "--cases=shape-right", "--new-tokens=41", "--max-num-seqs=1", "--max-num-batched-tokens=64")
    assert not (tmp_path / "out.json").exists()


def test_speculation_times_only_a_model_that_copies_or_edits():
    def describe(case, text, finish_reason="stop"):
        work = CASES[case].work(demo_llm(), SimpleNamespace(new_tokens=8))
        result = SimpleNamespace(outputs=[SimpleNamespace(text=text, finish_reason=finish_reason)])
        return work.describe(SimpleNamespace(results=[result]))

    assert describe("copy", COPY.expected[:50], "length") == "100% of the words are as asked"
    assert describe("edit", EDIT.expected).endswith("3 of 3 changes")
    for case, text in (("copy", COPY.expected[:50]), ("edit", EDIT.expected.replace("Helen", "Marta", 1))):
        with pytest.raises(SystemExit, match="did not do as it was asked"):
            describe(case, text)


def test_the_shares_of_the_lookup_match_those_counted_by_hand():
    # Nothing matches 9, 1. After 1, 2 it drafts 3 and then 4, of which the first is right. Nothing matches 3, 7.
    assert drafted_shares([1, 2, 3, 4, 9, 1], [2, 3, 7, 8]) == (2 / 4, 1 / 4)


def test_roofline_divides_the_work_of_a_cold_prefill_and_of_one_step_by_their_time(run):
    figures, model = run(roofline, *FLAGS[roofline]), demo_decoder()
    for kind, work, ms, probes in [
        ("prefill", prefill_operations(model, 64), 64 * TOKEN_MS + STEP_MS, 4),
        ("decode", decode_bytes(model), STEP_MS, 3),
    ]:
        figure = figures[kind]
        assert (figure["ms"], figure["rate"], len(figure["probes"])) == (about(ms), about(work / ms / 1e6), probes)
        assert figure["share"] * max(figure["probes"].values()) == about(figure["rate"])
    # Four calls between two readings: each is a product of square matrices, or reads 64 of them.
    probes = figures["prefill"]["probes"]["16 x 16 x 16, ti,oi->to"], figures["decode"]["probes"]["sum"]
    assert probes == pytest.approx([4 * work / READING_SECONDS / 1e9 for work in (2 * 16**3, 64 * 16**2 * 4)], rel=1e-3)


def test_prefill_times_cold_prompts_and_its_checkpoints_add_no_step(run):
    figures, model, one_step = run(prefill, *FLAGS[prefill]), demo_decoder(), 64 * TOKEN_MS + STEP_MS
    marked = figures["checkpoints"]
    assert marked["seconds"] == [about({"plain": one_step / 1000, "marked": one_step / 1000})] * 2
    assert [next(iter(pair)) for pair in marked["seconds"]] == ["marked", "plain"]
    assert (marked["count"], marked["added"]) == (2, about(0))

    per_token = {n: (prefill_operations(model, n) + attention_operations(model, n)) / n for n in (64, 128)}
    assert figures["length"]["tokens"] == {
        str(n): about({"ms_per_token": one_step / 64, "gflop_per_token": each / 1e9}) for n, each in per_token.items()
    }
    assert figures["length"]["excess"] == about(per_token[64] / per_token[128] - 1)


def test_buckets_finds_the_cost_of_a_token_and_of_a_step(run):
    assert run(buckets, *FLAGS[buckets]) == {
        "ms": about({str(size): size * TOKEN_MS + STEP_MS for size in (32, 64)}),
        "ms_per_token": about(TOKEN_MS),
        "ms_per_step": about(STEP_MS),
    }


@pytest.mark.slow
def test_scaling_gives_both_engines_the_same_work(run):
    sizes = "--tokens=256", "--prefixes=2", "--batch=2", "--prompt-tokens=20", "--max-num-batched-tokens=64"
    assert run(scaling, *sizes) == {
        "max_model_len and kv_cache_tokens": [256, 2560],
        "cached prefixes": [2, 20],
        "prefill step, ms": [20 * TOKEN_MS + STEP_MS] * 2,
        "decode step, ms": [STEP_MS] * 2,
    }


def test_host_charges_each_caller_for_the_decode_steps_of_its_own_thread(run, monkeypatch):
    """Here a thread's clock moves by a millisecond for each row that it starts, in a prefill or a decode."""
    dispatch, this_thread = Runner.dispatch, threading.local()

    def thread_time():
        return getattr(this_thread, "seconds", 0)

    def charged(runner, plan, *rest):
        this_thread.seconds = thread_time() + len(plan.sampled) / 1000
        return dispatch(runner, plan, *rest)

    monkeypatch.setattr(Runner, "dispatch", charged)
    monkeypatch.setattr(host, "time", SimpleNamespace(thread_time=thread_time))
    assert run(host, *FLAGS[host]) == {
        name: about({"real_ms": 4, "idle_ms": 4}) for name in ("generate", "AsyncLLM", "engine.step")
    }


def test_load_sends_the_same_requests_in_each_way_and_notes_each_token(run, monkeypatch):
    timed, summarize = [], load.summarize
    monkeypatch.setattr(load, "summarize", lambda rounds, local: (timed.extend(rounds), summarize(rounds, local))[1])
    sizes = "--requests=6", "--clients=2", "--new-tokens=4", "--listing-tokens=40"
    figures = run(load, *sizes, "--enforce-eager", *LIMIT_FLAGS)
    ways = "in process", "gRPC", "HTTP"
    assert figures == {name: summarize([each], timed[:1]) for name, each in zip(ways, timed, strict=True)}
    local, *served = ([[token for token, _ in each.answer] for each in timelines] for timelines, _ in timed)
    assert served == [local, local]
    for timelines, _ in timed:
        assert [each.cached_tokens for each in timelines] == [0, 0, 40, 40, 40, 40]
        assert [len(each.times) - 1 for each in timelines] == [len(each.answer) for each in timelines]


@pytest.mark.slow
def test_load_serves_a_shape_though_http_needs_a_tokenizer(run):
    model = "--model=0.8B", f"--hf-overrides={json.dumps({'text_config': ONE_LAYER})}", "--enforce-eager"
    figures = run(load, *model, "--requests=2", "--clients=2", "--new-tokens=2", "--listing-tokens=8", *LIMIT_FLAGS)
    assert figures["HTTP"]["tokens/s"] > 0


def test_load_sums_up_its_timelines():
    def rounds(*times):
        return [load.Round([load.Timeline(each) for each in of_round], cpu_seconds=2) for of_round in times]

    served = rounds([[0, 1, 1.5], [1, 4, 5]], [[9, 11]], [[0, 2]])
    figures = load.summarize(served, in_process=rounds([[0, 1]], [[0, 0.5]], [[0, 1.5]]))
    assert figures == about(
        {"tokens/s": 0.5, "kept %": 75, "CPU ms/token": 2000}
        | {"first p50 ms": 2000, "first p99 ms": 2970, "between p50 ms": 750, "between p99 ms": 995}
    )


@pytest.mark.slow
def test_startup_fills_one_cache_and_starts_from_it(run, monkeypatch):
    starts, start = [], startup._start

    def watched(options, folder):
        starts.append((folder, bool(os.listdir(folder)), options.get("enforce_eager", False)))
        return start(options, folder)

    monkeypatch.setattr(startup, "_start", watched)
    figures = run(startup, "--max-num-batched-tokens=4", "--max-num-seqs=1")
    folder = starts[0][0]
    assert dict(zip(figures, starts, strict=True)) == {
        "empty cache": (folder, False, False),
        "warm cache": (folder, True, False),
        "warm cache, enforce_eager": (folder, True, True),
    }


def test_the_counts_of_work_match_those_made_by_hand(tmp_path):
    write_config("0.8B", tmp_path)
    model = Decoder(ModelFiles(tmp_path, None).config, "float32")
    recurrent, attention = (6144 + 2 * 2048 + 32) * 1024, (4096 + 1024 + 2048) * 1024
    mlp, head = 3 * 3584 * 1024, 248_320
    in_layers = 18 * recurrent + 6 * attention + 24 * mlp
    assert prefill_operations(model, 512) == 2 * (512 * in_layers + head * 1024)
    assert attention_operations(model, 3) == 6 * 8 * (1 + 2 + 3) * 2 * 2 * 256
    states = 18 * (16 * 128 * 128 + 3 * 6144)
    assert decode_bytes(model) == pytest.approx(4 * (in_layers + head * 1024 + 2 * states), rel=1e-3)

"""The CPU benchmarks at toy size. They check outputs and counts, never a time."""

import json
from types import SimpleNamespace

import jax
import pytest

from benchmarks import buckets, common, decode, fan_out, host, prefill, roofline, scaling, startup
from benchmarks.peers.peer import Group
from benchmarks.race import Referee
from benchmarks.shapes import write_config
from benchmarks.work import attention_operations, decode_bytes, prefill_operations
from hybridlm.loading.model_files import ModelFiles
from hybridlm.models.decoder import Decoder

SMALL_STEPS = "--max-num-batched-tokens=64"  # one bucket, so that little is compiled


@pytest.fixture
def run(tmp_path):
    def run(benchmark, *flags):
        benchmark.main(["--model=demo", "--repeats=1", f"--json={tmp_path}/out.json", *flags])
        report = json.loads((tmp_path / "out.json").read_text())
        assert report["hardware"] and report["versions"]["jax"] == jax.__version__
        return report["figures"]

    return run


FAN_OUT = ("--listing-tokens=50", "--questions=3", "--enforce-eager", SMALL_STEPS)


def test_fan_out(run):
    figures = run(fan_out, *FAN_OUT, "--repeats=2", "--slow-repeats=1")
    assert [len(figure["runs"]) for figure in figures.values()] == [2, 1]
    assert figures["with sharing"]["prefill_tokens"] <= 2 * (50 + 3 * 24)
    assert figures["without sharing"]["prefill_tokens"] == 2 * 3 * (50 + 24)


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
        run(fan_out, *FAN_OUT, f"--transformers={peer}")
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


def test_answers_are_compared_up_to_a_tie():
    common.check_answers([[(1, -1.0), (2, -1.0)]], [[(3, -1.0), (2, -5.0)]], 1e-3)
    for other in (-1.01, float("nan")):
        with pytest.raises(SystemExit, match="disagree"):
            common.check_answers([[(1, -1.0), (2, -1.0)]], [[(1, -1.0), (2, other)]], 1e-3)


@pytest.mark.slow
def test_decode(run):
    assert min(run(decode, "--batches=2", "--max-num-batched-tokens=4")["2"].values()) > 0


def test_roofline(run):
    figures = run(roofline, "--prompt-tokens=64", "--decode-steps=2", "--probe-size=16", SMALL_STEPS)
    for kind in ("prefill", "decode"):
        assert figures[kind]["share"] == pytest.approx(figures[kind]["rate"] / max(figures[kind]["probes"].values()))


def test_prefill(run):
    figures = run(prefill, "--short=64", "--long=128", "--every=32", "--pairs=2", SMALL_STEPS)
    assert figures["checkpoints"]["count"] == 2
    assert figures["length"]["tokens"].keys() == {"64", "128"}


def test_buckets(run):
    assert run(buckets, "--sizes", "64", "32")["ms"].keys() == {"32", "64"}


@pytest.mark.slow
def test_scaling(run):
    figures = run(scaling, "--tokens=256", "--prefixes=2", "--batch=2", "--prompt-tokens=20", SMALL_STEPS)
    assert figures["max_model_len and kv_cache_tokens"] == [256, 2560]
    assert figures["cached prefixes"] == [2, 20]


def test_host(run):
    assert run(host, "--requests=4", "--steps=2").keys() == {"generate", "engine.step"}


@pytest.mark.slow
def test_startup(run):
    figures = run(startup, "--max-num-batched-tokens=4", "--max-num-seqs=1")
    assert figures.keys() == {"empty cache", "warm cache", "warm cache, enforce_eager"}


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

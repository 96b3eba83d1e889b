"""`python -m benchmarks.parity`, with what tests/record_transformers_parity.py recorded in place of transformers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.parity import __main__ as parity
from benchmarks.parity.cases import Case
from benchmarks.parity.engine_runs import Observation, Run
from benchmarks.parity.findings import compare_case, verdict
from hybridlm import LLM
from tests.tiny_model import long_memory_tensors, tiny_config, write_model

RECORDED = np.load(Path(__file__).parent / "data" / "transformers_parity.npz")
CASE = Case("recorded", RECORDED["prompt"].tolist())


def recorded_reference(python, checkpoint, options, dtype, observations, stage_ids):
    reference = {"versions": RECORDED["versions"]} | {f"float32/{key}": RECORDED[key] for key in ("streams", "logits")}
    for name, run in observations[0].runs.items():
        assert run.token_ids == RECORDED["token_ids"].tolist()
        positions, tokens = np.array(run.places).T
        reference[f"float32/recorded/{name}"] = RECORDED["logprobs"][positions - 1, tokens]
    return reference


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(parity, "require_torch", lambda python: None)
    monkeypatch.setattr(parity, "ask_transformers", recorded_reference)
    monkeypatch.setattr(parity, "choose_cases", lambda *_: ([CASE], {}))

    def run(tensors):
        model, report = write_model(tmp_path / "model", tiny_config(), tensors), tmp_path / "out.json"
        small = ["--max-num-seqs=1", "--max-num-batched-tokens=32", "--max-model-len=64", "--dtype=float32"]
        status = parity.main([str(model), f"--json={report}", *small])
        return status, json.loads(report.read_text())["figures"]

    return run


@pytest.mark.usefixtures("unoptimized")
def test_the_recorded_weights_pass_cold_and_from_a_hit(run):
    status, figures = run(long_memory_tensors(tiny_config()))
    assert status == 0, figures
    assert [(each["check"], each["tokens"], each["cached"]) for each in figures["findings"]] == [
        ("log-probabilities, cold", 29 + 8, 0),
        ("log-probabilities, from a hit", 14 + 8, 15),
        ("each layer alone", 30, None),
    ]
    assert [(each["result"], each["limit"]) for each in figures["findings"]] == [
        ("agrees", limit) for limit in (1e-3, 1e-3, 1e-4)
    ]
    # Two implementations never agree to the last bit, so an error of 0 would mean that one met itself.
    assert all(0 < each["error"] <= each["limit"] for each in figures["findings"])
    assert (figures["first_layer"], figures["verdict"][:4]) == (None, "PASS")


def test_an_engine_that_is_wrong_only_after_a_hit_fails_and_the_cache_is_blamed(run, monkeypatch):
    generate = LLM.generate

    def wrong_after_a_hit(*arguments, **keywords):
        (result,) = generate(*arguments, **keywords)
        if result.num_cached_tokens:
            entry = result.outputs[0].logprobs[3]
            entry.update({token: replace(each, logprob=each.logprob - 0.01) for token, each in entry.items()})
        return [result]

    monkeypatch.setattr(LLM, "generate", wrong_after_a_hit)
    status, figures = run(long_memory_tensors(tiny_config()))
    results = [(each["result"], each["note"]) for each in figures["findings"]]
    assert (status, results) == (1, [("agrees", ""), ("DIFFERS", "first at token 33"), ("agrees", "")])
    assert figures["findings"][1]["error"] == pytest.approx(0.01, abs=1e-3)
    assert figures["verdict"].startswith("FAIL: 1 of 3") and figures["verdict"].endswith("the prefix cache.")


def test_an_altered_layer_is_named_and_no_later_one_is_blamed(run, monkeypatch, capsys):
    monkeypatch.setattr(parity, "_run_engine", lambda *_: ([Observation(CASE, CASE.prompt, {})], []))
    tensors = long_memory_tensors(tiny_config())
    tensors["model.language_model.layers.1.self_attn.o_proj.weight"][0] *= 2
    status, figures = run(tensors)
    assert (status, figures["first_layer"]) == (1, "layer 1 (Attention and MLP)")
    assert "1 of 5 stages" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ids", "logprob", "cached", "words"),
    [
        ([5, 6], -1.0005, 1, "PASS"),  # as tokenizer.json has it, though AutoTokenizer does not
        ([5, 7, 8], -1.0, 1, "prompt ids differ"),
        ([5, 6], -1.002, 1, "prefix cache"),
        ([5, 6], float("nan"), 1, "prefix cache"),
        ([5, 6], -1.0, 0, "prefix cache"),  # a miss gives the right figures too
    ],
)
def test_the_verdict(ids, logprob, cached, words):
    reference = {"ids/text": [5, 6], "auto_ids/text": [5, 7, 8], "float32/text/from a hit": [-1.0]}
    observation = Observation(Case("text", "any"), ids, {"from a hit": Run([*ids, 9], [(2, 9)], [logprob], cached, 1)})
    findings = compare_case(observation, {key: np.array(value) for key, value in reference.items()}, "float32")
    assert words in verdict(list(findings), None)


@pytest.mark.parametrize(("errors", "result"), [([0.15] * 7 + [3], "agrees"), ([0.25] * 8, "DIFFERS")])
def test_bfloat16_may_err_twice_as_much_as_transformers_but_for_a_stray_token(errors, result):
    reference = {"float32/text/cold": np.zeros(8), "bfloat16/text/cold": np.full(8, 0.1)}
    run = Run([5, 6], [(1, token) for token in range(8)], errors, 0, 0)
    (finding,) = compare_case(Observation(Case("text", [5]), [5], {"cold": run}), reference, "bfloat16")
    assert finding.result == result


def test_without_torch_it_says_what_to_do(tmp_path, capsys):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexit 1\n")
    python.chmod(0o755)
    assert parity.main(["demo", f"--transformers={python}"]) == 2
    assert f"{python} -m pip install torch" in capsys.readouterr().err

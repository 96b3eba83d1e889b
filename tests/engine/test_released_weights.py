"""The main job on released weights from the hub, against what tests/record_transformers_released.py recorded."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from benchmarks import quality
from hybridlm import LLM, SamplingParams
from tests.engine.support import keep_only_the_largest_buckets
from tests.license_questions import MODEL, NEW_TOKENS, conversations
from tests.prompts import distinct_tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_released.npz")


def ask_the_questions():
    """The results, and the count of prompt tokens that were computed."""
    sizes = {"max_num_seqs": 12, "max_num_batched_tokens": 256, "kv_cache_tokens": 2048}
    llm = LLM(MODEL, dtype="float32", enforce_eager=True, **sizes)
    keep_only_the_largest_buckets(llm)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=20)
    first, *others = conversations()
    scoring = replace(params, prompt_logprobs=0)
    results = llm.chat([first, *others[:-1]], [scoring] + [params] * len(others[:-1]), use_tqdm=False)
    results += llm.chat(others[-1], params, use_tqdm=False)
    return results, llm.stats().prefill_tokens


@pytest.fixture
def process(monkeypatch):
    """With the code generator that users get. The older one's time grows with the square of a model's depth."""
    try:
        hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        pytest.skip(f"{MODEL} cannot be had from the Hugging Face hub: {error}")
    flags = os.environ.get("XLA_FLAGS", "")
    monkeypatch.setenv("XLA_FLAGS", flags.replace("xla_cpu_disable_new_fusion_emitters=true,", ""))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def test_many_questions_on_one_document(process):
    results, prefill_tokens = process.submit(ask_the_questions).result()
    prompts = [RECORDED[f"{index}.prompt"].tolist() for index in range(len(results))]
    assert [result.prompt_token_ids for result in results] == prompts
    assert prefill_tokens <= 1.02 * distinct_tokens(prompts)
    assert results[-1].num_cached_tokens == len(prompts[-1]) - distinct_tokens(prompts) + distinct_tokens(prompts[:-1])
    assert results[0].outputs[0].text == "The name of this license is"
    for index, result in enumerate(results):
        likeliest, output = RECORDED[f"{index}.likeliest"], result.outputs[0]
        assert output.token_ids == likeliest[:, 0].tolist()
        ours = [[entry[token].logprob for token in row] for entry, row in zip(output.logprobs, likeliest, strict=True)]
        np.testing.assert_allclose(ours, RECORDED[f"{index}.logprobs"], atol=1e-3, rtol=0)

    ours = [entry[token].logprob for entry, token in zip(results[0].prompt_logprobs[1:], prompts[0][1:], strict=True)]
    np.testing.assert_allclose(ours, RECORDED["0.prompt_logprobs"], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_int8_with_fp8_keys_and_values_costs_little_and_saves_much(process):
    figures = process.submit(quality.main, ["--settings", "int8+fp8-kv"]).result()
    assert 0 < figures["int8+fp8-kv"]["rise"] < 0.04
    assert 0.25 < figures["int8+fp8-kv"]["share_of_bytes"] < 0.29

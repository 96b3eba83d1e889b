"""The main job on released weights from the hub, against what tests/record_transformers_released.py recorded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from hybridlm import LLM, SamplingParams
from tests.engine.support import keep_only_the_largest_buckets
from tests.license_questions import MODEL, NEW_TOKENS, conversations
from tests.prompts import distinct_tokens

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_released.npz")


@pytest.fixture(scope="module")
def released():
    try:
        hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        pytest.skip(f"{MODEL} cannot be had from the Hugging Face hub: {error}")
    sizes = {"max_num_seqs": 12, "max_num_batched_tokens": 256, "kv_cache_tokens": 2048}
    llm = LLM(MODEL, dtype="float32", enforce_eager=True, **sizes)
    keep_only_the_largest_buckets(llm)
    return llm


def test_many_questions_on_one_document(released):
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=20)
    first, *others = conversations()
    scoring = replace(params, prompt_logprobs=0)
    results = released.chat([first, *others[:-1]], [scoring] + [params] * len(others[:-1]), use_tqdm=False)
    results += released.chat(others[-1], params, use_tqdm=False)
    prompts = [RECORDED[f"{index}.prompt"].tolist() for index in range(len(results))]
    assert [result.prompt_token_ids for result in results] == prompts
    assert released.stats().prefill_tokens <= 1.02 * distinct_tokens(prompts)
    assert results[-1].num_cached_tokens == len(prompts[-1]) - distinct_tokens(prompts) + distinct_tokens(prompts[:-1])
    assert results[0].outputs[0].text == "The name of this license is"
    for index, result in enumerate(results):
        likeliest, output = RECORDED[f"{index}.likeliest"], result.outputs[0]
        assert output.token_ids == likeliest[:, 0].tolist()
        ours = [[entry[token].logprob for token in row] for entry, row in zip(output.logprobs, likeliest, strict=True)]
        np.testing.assert_allclose(ours, RECORDED[f"{index}.logprobs"], atol=1e-3, rtol=0)

    ours = [entry[token].logprob for entry, token in zip(results[0].prompt_logprobs[1:], prompts[0][1:], strict=True)]
    np.testing.assert_allclose(ours, RECORDED["0.prompt_logprobs"], atol=1e-3, rtol=0)

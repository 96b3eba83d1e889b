"""Engines on the makers' checkpoints, against transformers on the same weights widened."""

import jax
import numpy as np
import pytest

from hybridlm import LLM
from tests.engine.draft_passes import generate_and_watch
from tests.engine.support import VOCAB_SIZE, as_new, assert_as_recorded, generate, greedy, keep_only_the_largest_buckets
from tests.grid import grid
from tests.quantized import CHECKPOINTS, recording, write_checkpoint

pytestmark = pytest.mark.usefixtures("unoptimized")

LIMITS = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 80, "kv_cache_tokens": 128}
PARAMS = greedy(4, logit_bias=None)
# (checkpoint, back end, devices). With the test of drafts, the quick ones have every kind of number.
QUICK = [("modelopt_mixed", "pallas", 1), ("gptq_int4_desc_act", "xla", 2), ("compressed_int8_channel", "xla", 1)]
EVERY = [(name, *engine) for name in CHECKPOINTS for engine in (("xla", 2), ("pallas", 1))]


def open_engine(name, folder, backend, devices, **options):
    if devices > jax.local_device_count():
        pytest.skip("needs more GPUs")
    options |= {"kernel_backend": backend, "tensor_parallel_size": devices, "max_logprobs": VOCAB_SIZE, **LIMITS}
    llm = LLM(write_checkpoint(name, folder), dtype="float32", enforce_eager=True, **options)
    keep_only_the_largest_buckets(llm)
    return llm


@pytest.mark.parametrize(("name", "backend", "devices"), grid(QUICK, EVERY))
def test_log_probabilities(tmp_path, name, backend, devices):
    llm, recorded = open_engine(name, tmp_path, backend, devices), recording(name)
    assert_as_recorded(recorded, ["answer"], generate(llm, [recorded["prompt"].tolist()], PARAMS))


@pytest.mark.parametrize(
    ("name", "backend", "devices"),
    grid(
        [("fp8_blocks_draft", "xla", 1)], [("compressed_int4_draft", "xla", 2), ("compressed_int4_draft", "pallas", 1)]
    ),
)
def test_a_quantized_draft_layer(tmp_path, name, backend, devices):
    llm = as_new(open_engine(name, tmp_path, backend, devices, speculative_config={"method": "mtp"}), "mtp")
    recorded = recording(name)
    prompt = recorded["prompt"].tolist()
    results, passes = generate_and_watch(llm, [prompt], PARAMS)
    assert_as_recorded(recorded, ["answer"], results)
    first = (*prompt, results[0].outputs[0].token_ids[0])
    outputs = [passes[first, index].output for index in range(2)]
    np.testing.assert_allclose(outputs, recorded["draft_outputs"][:2], atol=1e-3, rtol=0)

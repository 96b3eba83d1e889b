"""The option `quantization`, and the rounding behind it."""

import gc
import tracemalloc
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from hybridlm import LLM
from hybridlm.engine import startup
from hybridlm.layers.rounding import round_like, widen
from hybridlm.layers.weight import Parameter, Weight
from hybridlm.loading.weights import parameters
from pallas_kernels.narrow_matmul import NarrowMatrix
from tests.engine.support import (
    SMALL,
    VOCAB_SIZE,
    generate,
    greedy,
    keep_only_the_largest_buckets,
    logprob_table,
    stored_weights,
)
from tests.families import write_family
from tests.grid import grid
from tests.prompts import tokens

pytestmark = pytest.mark.usefixtures("unoptimized")

LIMITS = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 40, "max_logprobs": VOCAB_SIZE}
NUMBERS = {
    "int8": np.arange(-127, 128),
    "int4": np.arange(-7, 8),
    "fp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
    "fp8": np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF]).view(ml_dtypes.float8_e4m3fn),
}
STEERING = ("router.weight", "shared_gate.weight", "in_proj_a.weight", "in_proj_b.weight", "in_proj_dt.weight")


def nearest(wide, number):
    """Each row, with its largest entry as the largest number."""
    numbers = np.unique(NUMBERS[number].astype(np.float32))
    scales = np.abs(wide).max(axis=-1, keepdims=True) / numbers[-1]
    return numbers[np.searchsorted((numbers[1:] + numbers[:-1]) / 2, wide / scales)] * scales


@pytest.mark.parametrize("number", NUMBERS)
def test_each_entry_goes_to_the_nearest_number(number):
    wide = np.random.default_rng(0).normal(size=(2, 300, 1000)).astype(np.float32)  # several bands of rows
    found = widen(round_like(NarrowMatrix.describe(wide.shape, number), wide), np.float32)
    assert np.mean(found != nearest(wide, number)) < 1e-4  # exact ties may go either way


@pytest.mark.parametrize("number", NUMBERS)
def test_rounding_keeps_a_row_of_zeros_and_does_not_hide_nan(number):
    wide = np.array([[0, 0], [1, np.nan], [-3, 0]], np.float32)
    found = widen(round_like(NarrowMatrix.describe(wide.shape, number), wide), np.float32)
    np.testing.assert_allclose(found, [[0, 0], [np.nan, np.nan], [-3, 0]], rtol=1e-6)


def open_engine(folder, **options):
    llm = LLM(folder, dtype="float32", enforce_eager=True, **LIMITS | options)
    keep_only_the_largest_buckets(llm)
    return llm


@pytest.mark.parametrize(
    ("family", "number", "devices"),
    grid([("granite", "int8", 2)], [("qwen3_5_moe", "int8", 1), ("nemotron_h_moe", "fp8", 2), ("llama", "fp8", 1)]),
)
def test_answers_are_those_of_the_rounded_weights(tmp_path, monkeypatch, family, number, devices):
    folder, prompt = write_family(family, tmp_path), tokens(30, 1)
    options = {"tensor_parallel_size": min(devices, jax.local_device_count())}
    (found,) = generate(open_engine(folder, quantization=number, **options), [prompt], greedy(2))

    def load_rounded(model, tower, files, load_format, group, draft):
        load_weights(model, tower, files, load_format, group, draft)
        for name, param in parameters(model).items():
            if isinstance(param.get_value(), Weight) and not name.endswith(STEERING):
                shapes = NarrowMatrix.describe(param.whole_shape, number)
                param.fill(widen(round_like(shapes, param.whole()), np.float32), group)

    load_weights = startup.load_weights
    monkeypatch.setattr(startup, "load_weights", load_rounded)
    (expected,) = generate(open_engine(folder), [prompt], greedy(2))
    np.testing.assert_allclose(logprob_table(found.outputs[0]), logprob_table(expected.outputs[0]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("number", ["int8", "fp8"])
def test_every_matrix_that_does_not_steer_takes_a_byte_an_entry_and_a_scale_a_row(tmp_path, number):
    folder = write_family("qwen3_5_moe", tmp_path)
    stored = stored_weights(folder, draft=True)
    narrow = [name for name, whole in stored.items() if whole.ndim > 1 and not name.endswith((*STEERING, "1d.weight"))]
    assert {"embed_tokens.weight", "lm_head.weight", "mtp.fc.weight"} <= set(narrow)
    wide_bytes = 4 * sum(whole.size for whole in stored.values())
    saved = sum(3 * stored[name].size - 4 * stored[name][..., 0].size for name in narrow)
    options = {"speculative_config": {"method": "mtp"}}
    assert open_engine(folder, **options).stats().weight_bytes == wide_bytes
    assert open_engine(folder, quantization=number, **options).stats().weight_bytes == wide_bytes - saved


def test_the_model_is_never_wide_as_a_whole(monkeypatch):
    def fill_and_count(param, whole, group):
        fill(param, whole, group)
        on_devices = sum(array.nbytes for array in jax.live_arrays()) - before
        held.append(on_devices + tracemalloc.get_traced_memory()[0])

    def watched(*arguments, **keywords):
        tracemalloc.start()
        load_weights(*arguments, **keywords)
        tracemalloc.stop()

    wide = LLM("demo", dtype="float32", enforce_eager=True, **SMALL)
    gc.collect()
    held, before = [], sum(array.nbytes for array in jax.live_arrays())
    fill, load_weights = Parameter.fill, startup.load_weights
    monkeypatch.setattr(Parameter, "fill", fill_and_count)
    monkeypatch.setattr(startup, "load_weights", watched)
    LLM("demo", dtype="float32", quantization="int8", enforce_eager=True, **SMALL)
    # A quarter is the result, which counts twice where a CPU device keeps NumPy's memory.
    assert 0.25 < max(held) / wide.stats().weight_bytes < 0.7


def test_an_unknown_quantization_is_refused():
    with pytest.raises(ValueError, match="quantization must be one of int8, fp8, got 'awq'"):
        LLM(Path("nowhere"), quantization="awq")

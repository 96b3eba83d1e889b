"""The weight type by itself, and whole models whose matrices all have another format."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from hybridlm import LLM
from hybridlm.layers.weight import Weight, matrix
from hybridlm.loading import weights
from hybridlm.parallel.split import REPLICATED, Section, Split
from hybridlm.runner.device import find_group
from tests.engine.support import LIMITS, assert_as_recorded, generate, greedy
from tests.families import write_family, write_vision_moe
from tests.photos import image_prompt, recorded_image_prompts
from tests.prompts import recorded_prompts
from tests.vision_model import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("unoptimized")

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_families.npz")
DEVICES = min(2, jax.local_device_count())
GATES = ("in_proj_a.weight", "in_proj_b.weight", "in_proj_dt.weight")


class Scaled(Weight):
    """[inputs, outputs], with a scale for each output. The scales are powers of two, so the format loses nothing."""

    scales: Any
    note_use: Any = struct.field(pytree_node=False)

    @classmethod
    def like(cls, weight, note_use=lambda method: None):
        *stack, outputs, inputs = weight.shape
        values, scales = (jax.ShapeDtypeStruct((*stack, rows, outputs), weight.dtype) for rows in (inputs, 1))
        return cls(values, scales, note_use)

    @property
    def shape(self):
        *stack, inputs, outputs = self.values.shape
        return *stack, outputs, inputs

    def encode(self, plain):
        values = np.asarray(plain, np.float32).swapaxes(-1, -2)
        scales = np.ldexp(np.float32(1), np.frexp(np.abs(values).max(axis=-2, keepdims=True))[1])
        return self.replace(values=values / scales, scales=scales)

    def plain(self):
        self.note_use("plain")
        return (self.values * self.scales).swapaxes(-1, -2)

    def splits(self, plain):
        last = len(self.shape) - 1
        by_input = plain.axis == last
        split = Split(last - 1 if by_input else last, plain.sections)
        return self.replace(values=split, scales=REPLICATED if by_input else split)

    def rows(self, indices):
        self.note_use("rows")
        return jax.nn.one_hot(indices, self.shape[0]) @ (self.values * self.scales).T

    def matmul(self, x, out_dtype=None):
        self.note_use("matmul")
        return x @ self.values * self.scales

    def grouped_matmul(self, x, group_sizes, backend):
        self.note_use("grouped_matmul")
        return jax.lax.ragged_dot(x, self.values * self.scales, group_sizes)


def random(*shape):
    return np.random.RandomState(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("rows", [1, 5, 97])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_form_of_the_product_gives_the_same(rows, dtype):
    x, values = random(rows, 24), random(40, 24).astype(dtype)
    expected = x.astype(dtype).astype(np.float64) @ values.astype(np.float64).T
    result = jax.jit(lambda weight: weight.matmul(x, jnp.float32))(Weight(values))
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_a_stack_multiplies_each_group_by_its_own_matrix():
    x, values = random(6, 16), random(3, 32, 16)
    result = Weight(values).grouped_matmul(x, np.array([2, 0, 4], np.int32), "xla")
    np.testing.assert_allclose(result, np.concatenate([x[:2] @ values[0].T, x[2:] @ values[2].T]), atol=1e-4)


def test_rows_that_another_device_holds_are_zeros():
    values = random(4, 8)
    result = Weight(jnp.asarray(values)).rows(jnp.array([3, -1, 4, 0]))
    np.testing.assert_array_equal(result, [values[3], np.zeros(8), np.zeros(8), values[0]])


@pytest.mark.parametrize("in_format", [lambda weight: weight, Scaled.like], ids=["plain", "scaled"])
@pytest.mark.parametrize(
    ("axes", "input_axes"),
    [(((Section("features", 7),), 4), 1), ((3, 4, (Section("features", 7),)), 1), ((5, 3, 2, 2), 3)],
    ids=["outputs divided", "a stack's inputs divided", "several input axes"],
)
def test_what_is_stored_and_hashed_is_the_plain_form_in_any_format(in_format, axes, input_axes):
    param = matrix(*axes, dtype=jnp.float32, input_axes=input_axes)
    param.set_value(in_format(param.get_value()))
    whole = random(*param.whole_shape)
    param.fill(whole, find_group(DEVICES))
    np.testing.assert_array_equal(param.whole(), whole, strict=True)


@pytest.fixture
def uses(monkeypatch):
    """Engines load every matrix as `Scaled`. For each one's name, the methods that their programs have called."""
    uses, read_weights = {}, weights.read_weights

    def read_as_scaled(*arguments):
        for name, param, whole in read_weights(*arguments):
            if isinstance(weight := param.get_value(), Weight):
                called = uses[name] = set()
                param.set_value(Scaled.like(weight, called.add))
            else:
                assert whole.ndim == 1 or name.endswith(("conv1d.weight", "positions")), f"{name} is a bare matrix"
            yield name, param, whole

    monkeypatch.setattr(weights, "read_weights", read_as_scaled)
    return uses


def assert_runs_as_recorded(folder, prompt, recording, vocab_size):
    options = LIMITS | {"max_logprobs": vocab_size, "tensor_parallel_size": DEVICES, "kernel_backend": "xla"}
    llm = LLM(folder, dtype="float32", enforce_eager=True, **options)
    with jax.default_matmul_precision("highest"):
        results = generate(llm, [prompt], greedy(4, logprobs=vocab_size, logit_bias=None))
    assert_as_recorded(RECORDED, [recording], results)


def usual_uses(names):
    def methods(name):
        if name == "embed_tokens.weight":
            return {"rows"} if "lm_head.weight" in names else {"rows", "matmul"}
        return {"grouped_matmul" if ".experts." in name else "plain" if name.endswith(GATES) else "matmul"}

    return {name: methods(name) for name in names}


def test_a_model_with_a_tower_and_experts_runs_in_another_format(uses, tmp_path):
    prompt = image_prompt(*recorded_image_prompts()["several"])
    assert_runs_as_recorded(write_vision_moe(tmp_path), prompt, "vision_moe", VOCAB_SIZE)
    # The first block's program serves all the tower's blocks, so the others are never traced.
    traced = {name: called for name, called in uses.items() if ".blocks." not in name or ".blocks.0." in name}
    assert {"lm_head.weight", "visual.patch_embed.weight", "layers.0.mlp.router.weight"} <= traced.keys()
    assert traced == usual_uses(traced)


def test_a_model_with_mamba2_and_a_tied_head_runs_in_another_format(uses, tmp_path):
    assert_runs_as_recorded(write_family("granite", tmp_path), recorded_prompts()["long"], "granite.long", 256)
    assert uses["embed_tokens.weight"] == {"rows", "matmul"}
    assert uses == usual_uses(uses)

"""Every back end of the gates against the reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gates
from pallas_kernels.gates import reference
from tests.kernels.accuracy import assert_close

POISONED = 1


def make_inputs(tokens, heads, size, dtype, matrices):
    """One row is NaN, and the biases reach both ends of softplus, where its plain form overflows or gives 0."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(tokens, size)).astype(jnp.dtype(dtype))
    x[POISONED] = np.nan
    weights = (rng.normal(size=(matrices, heads, size)) / size**0.5).astype(x.dtype)
    dt_bias = np.array([100, -20, *rng.normal(size=heads - 2)], np.float32)
    return x, *weights, rng.normal(size=heads).astype(np.float32), dt_bias


def check(results, expected):
    """Head by head, so that a large gate cannot hide a small one. Products of bfloat16 are exact in float32."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, np.float32)
        assert np.isnan(np.asarray(result)[POISONED]).all()
        for ours, theirs in zip(*(np.delete(np.asarray(x), POISONED, axis=0).T for x in (result, wanted)), strict=True):
            assert_close(ours, theirs, "float32")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("tokens", "heads", "size", "dtype"),
    [pytest.param(19, 20, 72, "float32", marks=pytest.mark.smoke), (2051, 3, 136, "bfloat16")],
)
def test_gated_delta(tokens, heads, size, dtype, backend):
    inputs = make_inputs(tokens, heads, size, dtype, matrices=2)
    check(gates.gated_delta(*inputs, backend=backend), reference.gated_delta(*inputs))


@pytest.mark.smoke
@pytest.mark.filterwarnings("ignore:invalid value")
def test_ssd_keeps_its_steps_within_limits(backend):
    inputs, limits = make_inputs(19, 20, 264, "bfloat16", matrices=1), (0.1, 1.5)
    check(gates.ssd(*inputs, limits=limits, backend=backend), reference.ssd(*inputs, limits))


def test_weights_that_do_not_match_are_refused():
    x, a_weight, b_weight, *vectors = make_inputs(2, 4, 32, "float32", matrices=2)
    with pytest.raises(ValueError, match=r"b_weight has shape \[3, 32\], expected \[4, 32\]"):
        jax.eval_shape(partial(gates.gated_delta, backend="xla"), x, a_weight, b_weight[:3], *vectors)

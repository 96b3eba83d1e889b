"""Every back end of attention's norms, rotation and page write against the reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import attention_inputs
from pallas_kernels.attention_inputs.reference import norm_and_rotate
from tests.kernels.accuracy import assert_close

TOKENS, PAGES, EPS = 19, 24, 0.1


def make_inputs(size, query_size, dtype):
    """NaN fills what follows each query. The first and last pages are written, beside tokens that write none."""
    rng = np.random.default_rng(0)
    shapes = (TOKENS, 3, query_size), *[(TOKENS, 2, size)] * 2, *[(PAGES, 2, size)] * 2
    q, k, v, keys, values = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    q[:, :, size:] = np.nan
    pages = np.array([PAGES - 1, -1, *rng.permutation(np.arange(1, PAGES - 1))[: TOKENS - 4], 0, -1], np.int32)
    return q, k, v, keys, values, pages


@pytest.mark.parametrize(
    ("size", "query_size", "normed", "turned", "dtype", "scales"),
    [
        (256, 512, True, 24, "bfloat16", {}),
        (32, 32, False, 16, "float32", {}),
        (64, 128, True, 0, "float32", {}),
        pytest.param(64, 64, True, 8, "float32", {"norm_offset": 0.0, "rotary_gain": 1.25}, marks=pytest.mark.smoke),
    ],
)
def test_queries_and_written_pages(size, query_size, normed, turned, dtype, scales, backend):
    q, k, v, keys, values, pages = inputs = make_inputs(size, query_size, dtype)
    rng = np.random.default_rng(1)
    weights = tuple(rng.uniform(-0.5, 0.5, (2, size)).astype(np.float32)) if normed else None
    angles = rng.uniform(0, 1000, (TOKENS, turned)).astype(np.float32) if turned else None
    results = attention_inputs.prepare(*inputs, norm_weights=weights, eps=EPS, angles=angles, backend=backend, **scales)
    assert {result.dtype for result in results} == {q.dtype}

    out, new_keys, new_values = map(np.asarray, results)
    (q_weight, k_weight), writes = weights or (None, None), pages >= 0
    assert_close(out, norm_and_rotate(q[:, :, :size], q_weight, EPS, angles, **scales), dtype)
    assert_close(new_keys[pages[writes]], norm_and_rotate(k, k_weight, EPS, angles, **scales)[writes], dtype)
    assert (new_values[pages[writes]] == v[writes]).all()
    others = np.setdiff1d(np.arange(PAGES), pages)
    assert (new_keys[others] == keys[others]).all() and (new_values[others] == values[others]).all()


@pytest.mark.parametrize(
    ("query_size", "turned", "message"), [(16, 4, "16 features in a head"), (32, 17, "17 angles turn more than")]
)
def test_sizes_that_do_not_fit_are_refused(query_size, turned, message):
    prepare = partial(attention_inputs.prepare, angles=np.zeros((TOKENS, turned), np.float32), backend="xla")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(prepare, *make_inputs(32, query_size, "float32"))

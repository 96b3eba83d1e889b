"""FP8 pages are written as ml_dtypes rounds, and read as the reference reads the same codes, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import attention_inputs, e4m3, paged_attention, triton
from pallas_kernels.attention_inputs.reference import norm_and_rotate
from pallas_kernels.paged_attention import Group, QueryRun
from tests.grid import grid
from tests.kernels import test_attention_inputs, test_shared_attention
from tests.kernels.accuracy import assert_close

CODES = np.arange(256, dtype=np.uint8)
RUNS = [QueryRun(0, 1, 0, 150), QueryRun(1, 1, 1, 71), QueryRun(2, 1, 2, 9), QueryRun(3, 35, 3, 70)]
GROUPS = [Group([0, 1, *range(3, 38)], 0, 0, 70)]


def codes_of(x):
    return np.clip(np.asarray(x, np.float32), -448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)


def numbers_of(codes):
    return np.asarray(codes).view(jnp.float8_e4m3fn).astype(np.float32)


@pytest.fixture(params=["xla", "kernel", "kernel on a pool of 2 to 4 GiB"])
def backend(request, monkeypatch):
    if request.param.endswith("GiB"):
        monkeypatch.setattr(triton, "_OVERFLOWING_SIZES", range(2**62))
        for function in (
            attention_inputs.prepare,
            paged_attention.prefill,
            paged_attention.decode,
            paged_attention.attend_shared,
        ):
            function.clear_cache()
            request.addfinalizer(function.clear_cache)
    if request.param == "xla":
        return "xla"
    return "pallas" if jax.default_backend() == "gpu" else "interpret"


def test_every_code_widens_to_its_number():
    np.testing.assert_array_equal(jax.jit(e4m3.widen)(CODES), numbers_of(CODES))


def test_narrowing_rounds_to_even_saturates_and_keeps_nan():
    numbers = numbers_of(CODES[:127])
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = np.float32([449, 464, 465, 480, 1e30, np.inf, 1e-30])
    x = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), beyond])
    np.testing.assert_array_equal(jax.jit(e4m3.narrow)(np.stack([x, -x])), codes_of([x, -x]))
    assert np.isnan(numbers_of(e4m3.narrow(jnp.array([np.nan, -np.nan])))).all()


@pytest.mark.parametrize(
    ("size", "normed", "turned", "dtype"),
    grid(
        quick=[(64, True, 7, "bfloat16")],
        full=[
            (256, True, 32, "bfloat16"),
            (32, False, 16, "float32"),
            (64, True, 0, "float32"),
            (32, False, 0, "float32"),
        ],
    ),
)
def test_written_pages(size, normed, turned, dtype, backend):
    q, k, v, keys, values, pages = test_attention_inputs.make_inputs(size, size, dtype)
    keys, values, rng = codes_of(keys), codes_of(values), np.random.default_rng(1)
    v[0, 0, :5], k[2, 1] = [1e4, -np.inf, np.nan, 2**-9, 0], np.nan
    weights = tuple(rng.uniform(-0.5, 0.5, (2, size)).astype(np.float32)) if normed else (None, None)
    if normed:
        weights[1][[3, -1]] = 1000
    angles = rng.uniform(0, 1000, (len(q), turned)).astype(np.float32) if turned else None
    operands = map(jnp.asarray, (q, k, v, keys, values, pages))
    out, new_keys, new_values = attention_inputs.prepare(
        *operands, norm_weights=weights if normed else None, angles=angles, backend=backend
    )
    assert out.dtype == q.dtype
    assert_close(out, norm_and_rotate(q, weights[0], 1e-6, angles), dtype)
    writes = pages >= 0
    keys, values = numbers_of(keys), numbers_of(values)
    keys[pages[writes]] = numbers_of(codes_of(norm_and_rotate(k, weights[1], 1e-6, angles)[writes]))
    values[pages[writes]] = numbers_of(codes_of(v[writes]))
    np.testing.assert_array_equal(numbers_of(new_keys), keys)
    np.testing.assert_array_equal(numbers_of(new_values), values)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    grid(quick=[((4, 2, 32), "bfloat16")], full=[((6, 2, 64), "float32"), ((8, 2, 256), "bfloat16")]),
)
def test_attention_reads_the_codes_and_a_nan_reaches_only_its_own_row(shape, dtype, backend):
    q, keys, values, table = test_shared_attention.make_inputs(RUNS, GROUPS, 40, shape, dtype)
    inputs = q, codes_of(keys), codes_of(values), table
    clean = test_shared_attention.attend(inputs, RUNS, GROUPS, backend, decodes=3)
    assert clean.dtype == q.dtype
    assert_close(clean, test_shared_attention.expected(inputs, RUNS), dtype)

    inputs[1][table[0, 100], 0, 5], inputs[2][table[2, 3], 1, 4] = e4m3.NAN_CODE, 0x80 | e4m3.NAN_CODE
    spoiled = test_shared_attention.attend(inputs, RUNS, GROUPS, backend, decodes=3)
    assert np.flatnonzero(np.isnan(spoiled).any(axis=(1, 2))).tolist() == [0, 2]


def test_keys_and_values_of_different_dtypes_are_refused():
    q, keys, values, table = test_shared_attention.make_inputs(RUNS, GROUPS, 40, (4, 2, 32), "float32")
    rows = np.zeros(len(q), np.int32)
    with pytest.raises(ValueError, match="values has dtype float32, expected uint8"):
        paged_attention.decode(q, codes_of(keys), values, table, rows, rows, backend="xla")

"""Every back end of paged attention against the query-by-query reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import paged_attention
from pallas_kernels.paged_attention import QueryRun, build_query_table, reference
from tests.kernels.accuracy import assert_close

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
# (heads, key heads, head size): no grouping, groups that are no power of two, and one too large for a single block.
OTHER_SHAPES = [((3, 3, 64), "float32"), ((20, 1, 128), "float32"), ((8, 2, 256), "bfloat16")]


def make_inputs(dtype, runs, tokens, shape=(6, 2, 32), max_model_len=300):
    """q, keys, values and a page table of four rows in random order. Whatever `runs` do not need is NaN."""
    heads, key_heads, size = shape
    rng = np.random.default_rng(0)
    pages = 4 * max_model_len + 1
    page_table = 1 + rng.permutation(pages - 1).reshape(4, -1).astype(np.int32)
    page_table[1, :45] = page_table[0, :45]  # a shared prefix
    q = np.full((tokens, heads, size), np.nan)
    keys, values = np.full((2, pages, key_heads, size), np.nan)
    for start, length, row, position in runs:
        q[start : start + length] = 2 * rng.normal(size=(length, heads, size))
        used = page_table[row, : position + length]
        keys[used], values[used] = rng.normal(size=(2, len(used), key_heads, size))
    return *(x.astype(jnp.dtype(dtype)) for x in (q, keys, values)), page_table


def check_result(out, expected, runs, q):
    assert (out.dtype, out.shape) == (q.dtype, q.shape)
    for start, length, _, _ in runs:
        assert_close(np.asarray(out)[start : start + length], expected[start : start + length], q.dtype.name)


def check_prefill(runs, dtype, backend, tokens=200, scale=None, **sizes):
    runs = [QueryRun(*fields) for fields in runs]
    inputs = make_inputs(dtype, runs, tokens, **sizes)
    table = build_query_table(runs, num_tokens=tokens, max_runs=50)
    out = paged_attention.prefill(*inputs, table, backend=backend, scale=scale)
    check_result(out, reference.prefill(*inputs, runs, scale=scale), runs, inputs[0])


def check_decode(live_lengths, dtype, backend, count=6, scale=None, **sizes):
    rows = (np.arange(count, dtype=np.int32) + 1) % 4
    lengths = np.array(live_lengths + [0] * (count - len(live_lengths)), np.int32)
    runs = [QueryRun(index, 1, rows[index], length - 1) for index, length in enumerate(live_lengths)]
    inputs = make_inputs(dtype, runs, count, **sizes)
    out = paged_attention.decode(*inputs, rows, lengths, backend=backend, scale=scale)
    check_result(out, reference.decode(*inputs, rows, lengths, scale=scale), runs, inputs[0])


RUNS = {
    "nothing": [],
    "whole axis": [(0, 200, 2, 0)],
    "producer and consumer": [(1, 45, 0, 0), (46, 33, 1, 45), (79, 1, 0, 45)],
    "after cached prefixes": [(0, 1, 0, 0), (3, 31, 1, 97), (40, 32, 2, 128), (135, 65, 3, 235)],
    "more tiles than programs": [(4 * n, 1 + n % 4, n % 4, 5 * n) for n in range(50)],
}


@both_dtypes
@pytest.mark.parametrize("name", RUNS)
def test_prefill(name, dtype, backend):
    check_prefill(RUNS[name], dtype, backend)


@pytest.mark.parametrize(("shape", "dtype"), OTHER_SHAPES)
def test_prefill_at_other_head_shapes(shape, dtype, backend):
    check_prefill([(1, 35, 0, 100), (37, 3, 1, 0)], dtype, backend, tokens=40, shape=shape, max_model_len=140)


@pytest.mark.parametrize("lengths", [(96, 97, 100), (128, 129, 40), (290, 3, 1)], ids=str)
def test_xla_joins_the_tiles_of_long_runs(lengths):
    starts = np.cumsum([3, *lengths]).tolist()
    runs = [(starts[row], length, row, 7 + 120 * row) for row, length in enumerate(lengths)]
    check_prefill(runs, "float32", "xla", tokens=300, max_model_len=400)


@pytest.mark.smoke
def test_prefill_smaller_than_any_block_with_its_own_scale(backend):
    check_prefill([(0, 1, 3, 4)], "float32", backend, tokens=1, scale=1 / 64, max_model_len=5)


@both_dtypes
@pytest.mark.parametrize("lengths", [[], [1], [300], [64, 65, 1], [127, 128, 129, 300, 2, 257]], ids=str)
def test_decode(lengths, dtype, backend):
    check_decode(lengths, dtype, backend)


@pytest.mark.parametrize(("shape", "dtype"), OTHER_SHAPES)
def test_decode_at_other_head_shapes(shape, dtype, backend):
    check_decode([140, 7], dtype, backend, count=2, shape=shape, max_model_len=140)


@pytest.mark.parametrize("length", [pytest.param(1100, marks=pytest.mark.smoke), 4096, 4500])
def test_decode_of_one_long_row_with_its_own_scale(length, backend):
    check_decode([length], "float32", backend, count=1, scale=0.1, shape=(2, 1, 32), max_model_len=4500)


@pytest.mark.parametrize("live", [20, 70])
def test_decode_of_a_batch_too_large_to_split_much(live, backend):
    check_decode([150 - 2 * n for n in range(live)], "float32", backend, count=70, shape=(8, 8, 32), max_model_len=150)


def test_reference_agrees_with_dense_attention():
    runs = [QueryRun(0, 20, 2, 0)]
    q, keys, values, page_table = make_inputs("float32", runs, 20)
    pages = page_table[2, :20]
    with jax.default_matmul_precision("highest"):
        dense = jax.nn.dot_product_attention(q, keys[pages], values[pages], is_causal=True)
    assert_close(dense, reference.prefill(q, keys, values, page_table, runs), "float32")

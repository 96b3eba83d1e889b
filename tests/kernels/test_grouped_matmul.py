"""Every back end of the grouped product against the row-by-row reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import grouped_matmul
from pallas_kernels.grouped_matmul import reference, xla
from tests.kernels.accuracy import assert_close

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def make_inputs(sizes, rows, dtype, outputs=48, inputs=64):
    """x, weights and group sizes, with NaN in the padding rows and in the weights of empty groups."""
    rng = np.random.default_rng(0)
    sizes = np.array(sizes, np.int32)
    x, weights = rng.normal(size=(rows, inputs)), rng.normal(size=(len(sizes), outputs, inputs))
    x[sizes.sum() :] = weights[sizes == 0] = np.nan
    return x.astype(jnp.dtype(dtype)), weights.astype(jnp.dtype(dtype)), sizes


def check_result(out, x, weights, sizes):
    """Live rows are NaN where the reference is, and close to it elsewhere."""
    assert (out.dtype, out.shape) == (x.dtype, (len(x), weights.shape[1]))
    out, expected = np.asarray(out, np.float64)[: sizes.sum()], reference.matmul(x, weights, sizes)[: sizes.sum()]
    poisoned = np.isnan(expected)
    assert np.isnan(out[poisoned]).all()
    if sizes.any():
        assert_close(out[~poisoned], expected[~poisoned], x.dtype.name)


def check(sizes, rows, dtype, backend, **shape):
    inputs = make_inputs(sizes, rows, dtype, **shape)
    check_result(grouped_matmul.matmul(*inputs, backend=backend), *inputs)


# Six groups in 600 rows, which takes the largest row tile of each back end. One shape means one compilation.
SIZES = {
    "no live rows": [0, 0, 0, 0, 0, 0],
    "all in the first group": [600, 0, 0, 0, 0, 0],
    "all in the last group": [0, 0, 0, 0, 0, 600],
    "empty groups and padding": [0, 3, 0, 0, 200, 0],
    "around a tile": [127, 128, 129, 63, 64, 65],
    "the most tiles": [129, 129, 129, 129, 1, 83],
    "several groups in the last rows": [257, 256, 80, 1, 4, 2],
}


@both_dtypes
@pytest.mark.parametrize("name", SIZES)
def test_prefill(name, dtype, backend):
    check(SIZES[name], 600, dtype, backend)


def test_a_large_matrix_is_taken_in_two_bands():
    assert xla.band_width(1026, 1024) == 513
    check([9, 0, 2], 12, "float32", "xla", outputs=1026, inputs=1024)


def test_decode_with_more_groups_than_rows(backend):
    for sizes in ([0] * 20, [0, 1] * 8 + [0] * 4, [0] * 17 + [2, 0, 3], [8] + [0] * 19):
        check(sizes, 8, "bfloat16", backend, outputs=32, inputs=256)


@pytest.mark.parametrize(
    ("sizes", "outputs", "inputs", "dtype"),
    [
        ([1], 1, 1, "float32"),
        ([17, 1, 1, 1, 1], 37, 75, "float32"),
        ([15, 0, 33, 16], 70, 130, "bfloat16"),
        ([65, 0, 31], 129, 65, "bfloat16"),
    ],
    ids=str,
)
def test_other_tiles_and_awkward_sizes(sizes, outputs, inputs, dtype, backend):
    check(sizes, sum(sizes), dtype, backend, outputs=outputs, inputs=inputs)


@both_dtypes
def test_nan_stays_in_its_row_or_group(dtype, backend):
    x, weights, sizes = make_inputs([5, 130, 7, 450, 3, 5], 600, dtype)
    x[[4, 5, 599], 0] = weights[[2, 4]] = np.nan
    check_result(grouped_matmul.matmul(x, weights, sizes, backend=backend), x, weights, sizes)


@pytest.mark.smoke
def test_inside_shard_map(backend):
    inputs = make_inputs([2, 0, 5], 9, "float32", outputs=16, inputs=16)
    sharded = jax.shard_map(
        partial(grouped_matmul.matmul, backend=backend),
        mesh=jax.sharding.Mesh(jax.devices()[:1], "model"),
        in_specs=(jax.P(), jax.P(None, "model"), jax.P()),
        out_specs=jax.P(None, "model"),
        check_vma=False,
    )
    check_result(jax.jit(sharded)(*inputs), *inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "cuda"}, "Unknown backend 'cuda'"),
        ({"x": np.zeros((0, 64), np.float32)}, r"x has shape \[0, 64\]"),
        ({"x": np.zeros((4, 64), np.float16)}, "x has dtype float16"),
        ({"weights": np.zeros((2, 64, 48), np.float32)}, r"weights has shape \[2, 64, 48\]"),
        ({"weights": np.zeros((2, 48, 64), jnp.bfloat16)}, "weights has dtype bfloat16"),
        ({"group_sizes": np.zeros(3, np.int32)}, r"group_sizes has shape \[3\]"),
        ({"group_sizes": np.zeros(2, np.float32)}, "group_sizes has dtype float32"),
    ],
)
def test_bad_arguments_are_named(change, message, backend):
    x, weights, sizes = make_inputs([1, 3], 4, "float32")
    with pytest.raises(ValueError, match=message):
        grouped_matmul.matmul(**{"x": x, "weights": weights, "group_sizes": sizes, "backend": backend} | change)


@pytest.mark.parametrize(("rows", "dtype"), [(8, "bfloat16"), (65536, "bfloat16")])
def test_xla_temporaries_grow_with_neither_groups_nor_rows(rows, dtype):
    shapes = [((rows, 2048), dtype), ((512, 512, 2048), dtype), ((512,), "int32")]
    lowered = grouped_matmul.matmul.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes), backend="xla")
    # Two of the 512 groups' weights in float32.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2 * 4 * 512 * 2048


def test_reference_agrees_with_ragged_dot():
    x, weights, sizes = make_inputs([2, 1, 5], 8, "float32")
    check_result(jax.lax.ragged_dot(x, weights.swapaxes(1, 2), sizes, precision="highest"), x, weights, sizes)

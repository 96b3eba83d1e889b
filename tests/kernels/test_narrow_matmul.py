"""Every back end of the narrow products against the reference."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import narrow_matmul, triton
from pallas_kernels.narrow_matmul import NarrowMatrix, pallas_matmul, reference
from pallas_kernels.narrow_matmul.examples import FORMS, random_like
from pallas_kernels.tiles import MatmulTiles
from tests.grid import grid
from tests.kernels.accuracy import assert_close

INTERPRET = jax.default_backend() != "gpu"


def form(number, group, scale_dtype=np.float32, **extras):
    return partial(NarrowMatrix.describe, number=number, group=group, scale_dtype=scale_dtype, **extras)


ALL_FORMS = FORMS | {
    "asymmetric-int8": form("int8", 64, jnp.bfloat16, zero_points=True),
    "asymmetric rows": form("int8", None, zero_points=True),
    "fp4 rows": form("fp4", None, np.uint8, zero_points=True, row_scales=True),
    "groups of 256": form("int4", 256, zero_points=True),
    "groups of 96": form("int4", 96, np.float16, zero_points=True),
    "groups of 8": form("fp4", 8, np.uint8, row_scales=True),
    "groups of 3": form("int4", 3, zero_points=True),
    "ordered": form("int4", 32, np.float16, zero_points=True, order=True),
}
# The sizes are multiples of no tile, and 330 inputs cut the last group short.
PLAIN = [(1, 70, 330), (5, 32, 1024), (70, 37, 330), (300, 1, 2)]


def make_inputs(name, rows, shape, dtype):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, shape[-1])).astype(jnp.dtype(dtype)), random_like(ALL_FORMS[name](shape), rng)


def check_product(out, expected, x, name, backend):
    if (name, backend, x.dtype, jax.default_backend()) == ("int8", "xla", np.float32, "cpu"):
        # There the activations become two bytes each.
        assert np.linalg.norm(out - expected) < 2**-14 * np.linalg.norm(expected)
    else:
        assert_close(out, expected, x.dtype.name)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    grid(
        [
            *((name, PLAIN[0], "float32") for name in ALL_FORMS),
            ("block-fp8", PLAIN[1], "bfloat16"),
            ("int8", PLAIN[2], "bfloat16"),
            ("nvfp4", PLAIN[2], "bfloat16"),
            ("groups of 96", PLAIN[1], "bfloat16"),
            ("int4", PLAIN[3], "float32"),
        ],
        [(name, sizes, dtype) for name in ALL_FORMS for sizes in PLAIN for dtype in ("float32", "bfloat16")],
    ),
    ids=str,
)
def test_plain_product(name, sizes, dtype, backend):
    rows, *shape = sizes
    x, matrix = make_inputs(name, rows, shape, dtype)
    out = narrow_matmul.matmul(x, matrix, backend=backend)
    assert (out.dtype, out.shape) == (x.dtype, (rows, shape[0]))
    check_product(out, reference.matmul(x, matrix), x, name, backend)


@pytest.mark.parametrize(
    ("name", "dtype"),
    grid(
        [("block-fp8", "bfloat16"), ("int8", "float32"), ("nvfp4", "float32"), ("ordered", "bfloat16")],
        [(name, dtype) for name in ALL_FORMS for dtype in ("float32", "bfloat16")],
    ),
)
@pytest.mark.parametrize(("sizes", "rows"), grid([((0, 17, 1, 0, 3), 24)], [((129, 0, 64, 1), 200)]), ids=str)
def test_grouped_product(name, dtype, sizes, rows, backend):
    x, matrix = make_inputs(name, rows, (len(sizes), 37, 330), dtype)
    sizes, live = np.array(sizes, np.int32), sum(sizes)
    x[live:] = np.nan
    (matrix.scales if matrix.row_scales is None else matrix.row_scales)[sizes == 0] = np.nan
    out = narrow_matmul.grouped_matmul(x, matrix, sizes, backend=backend)
    assert (out.dtype, out.shape) == (x.dtype, (rows, 37))
    check_product(out[:live], reference.grouped_matmul(x, matrix, sizes)[:live], x, name, backend)


@pytest.mark.parametrize("number", ["int8", "fp8", "int4", "fp4"])
def test_every_code_widens_exactly(number):
    shapes = NarrowMatrix.describe((256, 2), number)
    codes = np.arange(256, dtype=np.uint8)[:, None].repeat(shapes.codes.shape[1], axis=1).view(shapes.codes.dtype)
    matrix = replace(shapes, codes=codes, scales=np.ones((256, 1), np.float32))
    out = pallas_matmul.matmul(np.eye(2, dtype=jnp.bfloat16), matrix, jnp.float32, interpret=INTERPRET)
    expected = reference.entries(matrix)
    finite = np.isfinite(expected)
    assert finite.sum() >= 2 * 254
    np.testing.assert_array_equal(np.asarray(out).T[finite], expected[finite])


def test_the_reference_reads_codes_as_their_formats_define_them():
    def entries(number, *codes):
        shapes = NarrowMatrix.describe((1, 2), number)
        codes = np.array([codes], np.uint8).view(shapes.codes.dtype)
        return reference.entries(replace(shapes, codes=codes, scales=np.ones((1, 1), np.float32))).tolist()

    assert entries("int8", 0x80, 0x7F) == [[-128, 127]]
    assert entries("fp8", 0xFE, 0x01) == [[-448, 2**-9]]
    assert entries("int4", 0x78) == [[-8, 7]]
    for code in range(16):
        assert entries("fp4", code) == [[float(np.uint8(code).view(ml_dtypes.float4_e2m1fn)), 0]]


def test_logits_keep_the_float32_sum(backend):
    x, matrix = make_inputs("fp8", 3, (40, 64), "bfloat16")
    matrix.scales[:] = 0.25  # so that no widened weight is rounded
    out = narrow_matmul.matmul(x, matrix, out_dtype=jnp.float32, backend=backend)
    assert out.dtype == np.float32
    assert_close(out, reference.matmul(x, matrix), "float32")


def test_nan_stays_in_its_row(backend):
    x, matrix = make_inputs("int8", 70, (37, 330), "bfloat16")
    x[3, 329] = np.nan
    nan = np.isnan(np.asarray(narrow_matmul.matmul(x, matrix, backend=backend), np.float32))
    assert nan[3].all() and nan.sum() == 37


def test_the_inputs_are_divided_among_programs_in_uneven_parts():
    (x, matrix), tiles = make_inputs("asymmetric-int4", 2, (20, 7 * 32 - 6), "float32"), MatmulTiles(16, 16, 32, 4, 1)
    assert pallas_matmul.count_parts(2, matrix, tiles) == 3
    out = pallas_matmul.matmul(x, matrix, jnp.float32, interpret=INTERPRET, tiles=tiles)
    assert_close(out, reference.matmul(x, matrix), "float32")


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 8192])
@pytest.mark.parametrize("shape", [(2560, 9216), (2560, 4096), (18_432, 2560), (248_320, 2560)], ids=str)
def test_the_matrices_of_a_4b_model_give_every_multiprocessor_a_program(rows, shape):
    matrix = FORMS["block-fp8"](shape)
    tiling = pallas_matmul.choose_tiling(rows, matrix, "bfloat16")
    tiles = -(-rows // tiling.rows) * -(-shape[0] // tiling.outputs)
    assert tiles * pallas_matmul.count_parts(rows, matrix, tiling) >= 132


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_codes_of_2_to_4_gib_are_read_in_pairs(name, monkeypatch):
    x, matrix = make_inputs(name, 6, (2, 20, 100), "float32")
    sizes = np.array([2, 4], np.int32)
    monkeypatch.setattr(triton, "_OVERFLOWING_SIZES", [matrix.codes.size])
    assert triton.addressable(matrix.codes).dtype == np.uint16
    out = pallas_matmul.grouped_matmul(x, matrix, sizes, interpret=INTERPRET)
    assert_close(out, reference.grouped_matmul(x, matrix, sizes), "float32")


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (FORMS["int8"]((2**20, 2049)), r"needs an even last axis, and has shape \[1048576, 2049\]"),
        (FORMS["nvfp4"]((2**20, 2**16)), r"cannot address one-byte scales or zero points of shape \[1048576, 4096\]"),
    ],
)
def test_what_a_kernel_cannot_address_is_refused(matrix, message):
    x = jax.ShapeDtypeStruct((1, matrix.shape[1]), jnp.bfloat16)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(narrow_matmul.matmul, backend="pallas"), x, matrix)


@pytest.mark.smoke
def test_inside_shard_map(backend):
    x, matrix = make_inputs("nvfp4", 2, (16, 32), "float32")
    sharded = jax.shard_map(
        partial(narrow_matmul.matmul, backend=backend),
        mesh=jax.sharding.Mesh(jax.devices()[:1], "model"),
        in_specs=(jax.P(), jax.P("model")),
        out_specs=jax.P(None, "model"),
        check_vma=False,
    )
    assert_close(jax.jit(sharded)(x, matrix), reference.matmul(x, matrix), "float32")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"number": "int2"}, "Unknown number 'int2'"),
        ({"group": 0}, "The group is 0"),
        ({"group": 16}, r"scales has shape \[8, 2\], expected \[8, 4\]"),
        ({"codes": np.zeros((8, 32), np.int8)}, "codes has dtype int8"),
        ({"codes": np.zeros((1, 8, 32), np.uint8)}, r"codes has shape \[1, 8, 32\]"),
        ({"codes": np.zeros((8, 30), np.uint8)}, r"x has shape \[1, 64\], expected \[any, 60\]"),
        ({"scales": np.zeros((8, 2), np.int32)}, "scales has dtype int32"),
        ({"zero_points": np.zeros((8, 1), np.int8)}, r"zero_points has shape \[8, 1\]"),
        ({"row_scales": np.zeros(8, np.float32)}, r"row_scales has shape \[8\]"),
        ({"order": np.zeros(32, np.int32)}, r"order has shape \[32\]"),
    ],
)
def test_bad_arguments_are_named(change, message, backend):
    x, matrix = make_inputs("asymmetric-int4", 1, (8, 64), "float32")
    with pytest.raises(ValueError, match=message):
        narrow_matmul.matmul(x, replace(matrix, **change), backend=backend)

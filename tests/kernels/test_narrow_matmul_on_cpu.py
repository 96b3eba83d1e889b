"""What only a CPU's narrow products do: widen a band at a time, and multiply in integers."""

import jax
import numpy as np
import pytest

from pallas_kernels import narrow_matmul
from pallas_kernels.narrow_matmul import reference
from pallas_kernels.narrow_matmul.examples import FORMS, random_like
from tests.kernels.accuracy import assert_close

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices widen the whole matrix")


@pytest.mark.parametrize(("name", "rows", "outputs"), [("nvfp4", 1, 1025), ("block-fp8", 97, 8195)])
def test_bands_that_do_not_divide_the_outputs_cover_them_all(name, rows, outputs):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(rows, 512)).astype(np.float32), random_like(FORMS[name]((outputs, 512)), rng)
    assert_close(narrow_matmul.matmul(x, matrix, backend="xla"), reference.matmul(x, matrix), "float32")


@pytest.mark.parametrize("name", FORMS)
def test_a_head_is_never_widened_as_a_whole(name):
    x, matrix = jax.ShapeDtypeStruct((1, 1024), np.float32), FORMS[name]((248_320, 1024))
    memory = narrow_matmul.matmul.lower(x, matrix, backend="xla").compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 << 20


@pytest.mark.smoke
def test_int8_keeps_each_activation_to_16_bits_of_its_row():
    x = np.random.default_rng(0).normal(size=(6, 256)).astype(np.float32)
    x[0, 0], x[1, 0], x[2], x[3], x[4] = 3000, -3000, 0, x[3] * 1e-20, x[4] * 1e20
    identity = narrow_matmul.NarrowMatrix(np.eye(256, dtype=np.int8), np.ones((256, 1), np.float32), number="int8")
    errors = np.abs(narrow_matmul.matmul(x, identity, backend="xla") - x)
    assert (errors.max(axis=1) <= np.abs(x).max(axis=1) / 64_000).all()


def test_int8_does_not_make_an_infinity_finite():
    x, matrix = np.ones((2, 64), np.float32), random_like(FORMS["int8"]((8, 64)), np.random.default_rng(0))
    x[1, 5] = np.inf
    assert np.isfinite(narrow_matmul.matmul(x, matrix, backend="xla")).sum(axis=1).tolist() == [8, 0]

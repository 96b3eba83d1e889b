"""Vision attention against its float64 definition. Patches past the length hold NaN."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import vision_attention
from pallas_kernels.vision_attention import reference
from tests.grid import grid
from tests.kernels.accuracy import assert_close


def operands(heads, patches, size, dtype, length):
    """The scores are spread widely, so that a query's peak moves from one block of keys to another."""
    q, k, v = np.random.default_rng(size).standard_normal((3, heads, patches, size))
    return [np.where(np.arange(patches)[:, None] < length, x, np.nan).astype(jnp.dtype(dtype)) for x in (2 * q, k, v)]


@pytest.mark.parametrize(
    ("size", "dtype"),
    grid(
        [(72, "bfloat16"), (64, "float32")],
        [(size, dtype) for size in (8, 24, 64, 72, 80, 104, 160, 256) for dtype in ("bfloat16", "float32")],
    ),
)
@pytest.mark.smoke
def test_every_live_patch_attends_to_all_live_patches(backend, size, dtype):
    # 300 patches are no multiple of any block, so the last blocks pass the arrays' end.
    for length in (1, 64, 131, 300):
        q, k, v = operands(3, 300, size, dtype, length)
        out = vision_attention.attend(q, k, v, np.int32(length), xla_block=128, backend=backend)
        assert (out.shape, out.dtype) == ((300, 3, size), q.dtype)
        assert_close(np.asarray(out)[:length], reference.attend(q, k, v, length), dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.zeros((2, 8, 32), np.float32)}, "k has shape"),
        ({"v": np.zeros((2, 16, 32), np.float16)}, "v has dtype"),
        ({"length": np.ones(1, np.int32)}, "length has shape"),
        ({"xla_block": 0}, "xla_block is 0"),
        (dict.fromkeys("qkv", np.zeros((1, 16, 260), np.float32)), "head size is 260"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = dict.fromkeys("qkv", np.zeros((2, 16, 32), np.float32)) | {"length": np.int32(3)} | change
    with pytest.raises(ValueError, match=message):
        vision_attention.attend(**arguments, backend="interpret")

"""The contract of vision attention: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, HEAD_SIZES, Backend, check_array, check_backend
from pallas_kernels.vision_attention import pallas_attention, xla


@partial(jax.jit, static_argnames=("xla_block", "backend"))
def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array, *, xla_block: int = 256, backend: Backend
) -> jax.Array:
    """Attend from each of the first `length` patches to all of them, with scores scaled by D ** -0.5.

    Args:
        q, k, v: [H, N, D], bfloat16 or float32. The Pallas kernel takes any D up to 256. Patches past `length` may
            hold anything, NaN included.
        length: an int32 scalar from 1 to N, which is not checked. The cost follows it, and not N.
        xla_block: the XLA version holds the scores of this many queries by this many keys, for every head. The Pallas
            kernel keeps its scores in registers.

    Returns:
        [N, H, D] in q's dtype, unspecified past `length`.
    """
    check_backend(backend)
    check_array("q", q, (None, None, None), *ACTIVATION_DTYPES)
    check_array("k", k, q.shape, q.dtype)
    check_array("v", v, q.shape, q.dtype)
    check_array("length", length, (), jnp.int32)
    if xla_block < 1:
        raise ValueError(f"xla_block is {xla_block}, expected at least 1.")
    if backend == "xla":
        return xla.attend(q, k, v, length, min(xla_block, q.shape[1]))
    if q.shape[2] > max(HEAD_SIZES):
        raise ValueError(f"The vision head size is {q.shape[2]}, but the kernel supports at most {max(HEAD_SIZES)}.")
    return pallas_attention.attend(q, k, v, length, interpret=backend == "interpret")

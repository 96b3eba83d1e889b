"""The contract of the narrow products: check the arguments and choose a back end."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend
from pallas_kernels.narrow_matmul import xla
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix


@partial(jax.jit, static_argnames=("out_dtype", "backend"))
def matmul(x: jax.Array, matrix: NarrowMatrix, *, out_dtype: DTypeLike | None = None, backend: Backend) -> jax.Array:
    """out[t] = matrix @ x[t].

    Args:
        x: [T, I], bfloat16 or float32. It may be wider if the matrix has an order. NaN in a row reaches no other row.
        matrix: [O, I].

    Returns:
        [T, O] in `out_dtype`, or else in x's, accumulated in float32.
    """
    check_backend(backend)
    if matrix.order is not None:
        x, matrix = x.at[:, matrix.order].get(mode="clip"), replace(matrix, order=None)
    check_array("x", x, (None, matrix.shape[-1]), *ACTIVATION_DTYPES)
    return xla.matmul(x, matrix).astype(out_dtype or x.dtype)


@partial(jax.jit, static_argnames="backend")
def grouped_matmul(x: jax.Array, matrix: NarrowMatrix, group_sizes: jax.Array, *, backend: Backend) -> jax.Array:
    """As `pallas_kernels.grouped_matmul.matmul`, for a stack [G, O, I]."""
    check_backend(backend)
    check_array("group_sizes", group_sizes, matrix.shape[:1], jnp.int32)
    if matrix.order is not None:
        groups = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)).sum(axis=1)
        x = jnp.take_along_axis(x, matrix.order.at[groups].get(mode="clip"), axis=1, mode="clip")
        matrix = replace(matrix, order=None)
    check_array("x", x, (None, matrix.shape[-1]), *ACTIVATION_DTYPES)
    return xla.grouped_matmul(x, matrix, group_sizes)

"""The contract of the narrow products: check the arguments and choose a back end."""

from dataclasses import replace
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend
from pallas_kernels.narrow_matmul import pallas_matmul, xla
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix, Number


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
    _check_matrix(matrix, axes=2)
    _check_rows(x, matrix)
    if matrix.order is not None:
        x, matrix = x.at[:, matrix.order].get(mode="clip"), replace(matrix, order=None)
    if backend == "xla":
        return xla.matmul(x, matrix).astype(out_dtype or x.dtype)
    return pallas_matmul.matmul(x, matrix, out_dtype or x.dtype, interpret=backend == "interpret")


@partial(jax.jit, static_argnames="backend")
def grouped_matmul(x: jax.Array, matrix: NarrowMatrix, group_sizes: jax.Array, *, backend: Backend) -> jax.Array:
    """As `pallas_kernels.grouped_matmul.matmul`, for a stack [G, O, I]."""
    check_backend(backend)
    _check_matrix(matrix, axes=3)
    _check_rows(x, matrix)
    check_array("group_sizes", group_sizes, matrix.shape[:1], jnp.int32)
    if matrix.order is not None:
        groups = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)).sum(axis=1)
        x = jnp.take_along_axis(x, matrix.order.at[groups].get(mode="clip"), axis=1, mode="clip")
        matrix = replace(matrix, order=None)
    if backend == "xla":
        return xla.grouped_matmul(x, matrix, group_sizes)
    return pallas_matmul.grouped_matmul(x, matrix, group_sizes, interpret=backend == "interpret")


def _check_rows(x: jax.Array, matrix: NarrowMatrix) -> None:
    check_array("x", x, (None, matrix.shape[-1] if matrix.order is None else None), *ACTIVATION_DTYPES)


def _check_matrix(matrix: NarrowMatrix, *, axes: int) -> None:
    """A kernel would read past the end of an array that is too small."""
    if matrix.number not in (numbers := get_args(Number.__value__)):
        raise ValueError(f"Unknown number {matrix.number!r}: choose one of {numbers}.")
    if matrix.group is not None and matrix.group < 1:
        raise ValueError(f"The group is {matrix.group}, expected at least 1, or None for a whole row.")
    check_array("codes", matrix.codes, (None,) * axes, jnp.int8 if matrix.number == "int8" else jnp.uint8)
    full = NarrowMatrix.describe(
        matrix.shape, matrix.number, matrix.group, zero_points=True, row_scales=True, order=True
    )
    check_array("scales", matrix.scales, full.scales.shape, jnp.float32, jnp.bfloat16, jnp.float16, jnp.uint8)
    for name in ("zero_points", "row_scales", "order"):
        if (array := getattr(matrix, name)) is not None:
            check_array(name, array, getattr(full, name).shape, getattr(full, name).dtype)

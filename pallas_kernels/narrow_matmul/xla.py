"""The narrow products in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.grouped_matmul import xla as grouped
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix


def matmul(x: jax.Array, matrix: NarrowMatrix) -> jax.Array:
    """x [T, I]; matrix [O, I] -> float32 [T, O]."""
    wide = matrix.widen().astype(x.dtype)
    return jnp.einsum("ti,oi->to", x, wide, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def grouped_matmul(x: jax.Array, matrix: NarrowMatrix, group_sizes: jax.Array) -> jax.Array:
    """x [R, I]; matrix [G, O, I]; group_sizes [G] -> [R, O]."""
    return grouped.matmul(x, matrix.widen().astype(x.dtype), group_sizes)

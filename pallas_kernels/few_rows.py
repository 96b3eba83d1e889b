"""How a CPU multiplies a few rows by a large matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

FEW_ROWS = 96
"""A CPU product repacks its right operand, which for up to this many rows costs as much as the arithmetic."""


def weight_first(einsum: Callable[..., jax.Array], x: jax.Array, weight: jax.Array) -> jax.Array:
    """x [T, I]; weight [O, I] -> [T, O], with the weight on the left. A lone row is padded to two."""
    rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
    # The barrier keeps XLA from swapping the operands back.
    return jax.lax.optimization_barrier(einsum("oi,ti->ot", weight, rows)).T[: len(x)]

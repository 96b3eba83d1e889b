"""Read and write whole rows of a pool in plain JAX, without making XLA copy the pool."""

import jax


def read_rows(pool: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`pool[indices]`, and the pool to write to afterwards.

    The barrier finishes the read before that write. Fused into its users, the read would make XLA copy the pool.
    """
    return jax.lax.optimization_barrier((pool.at[indices].get(mode="clip"), pool))


def write_rows(pool: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`pool[indices] = rows`, leaving out the indices that are -1."""
    return pool.at[indices].set(rows, mode="drop", wrap_negative_indices=False)

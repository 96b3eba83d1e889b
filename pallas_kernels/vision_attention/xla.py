"""Vision attention in plain JAX: for each block of queries, a running softmax over the blocks of keys."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def attend(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array, block: int) -> jax.Array:
    """Shapes as in `vision_attention.attend`, with `block` at most N."""
    heads, patches, size = q.shape
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    read = partial(lax.dynamic_slice_in_dim, slice_size=block, axis=1, allow_negative_indices=False)

    def each_block[T](visit: Callable[[jax.Array, T], T], carry: T) -> T:
        if block == patches:
            return visit(jnp.int32(0), carry)
        return lax.fori_loop(0, (length + block - 1) // block, lambda index, carry: visit(index * block, carry), carry)

    def attend_block(start: jax.Array, out: jax.Array) -> jax.Array:
        queries = read(q, start)

        def add_keys(key_start: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            # A slice that would pass N moves back, over keys that have been counted.
            places = jnp.minimum(key_start, patches - block) + np.arange(block)
            live = (key_start <= places) & (places < length)
            scores = jnp.where(live, einsum("hqd,hkd->hqk", queries, read(k, key_start)) * size**-0.5, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=2, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = jnp.where(live[:, None], read(v, key_start), 0)
            weighted = rescale * weighted + einsum("hqk,hkd->hqd", weights.astype(v.dtype), values)
            return new_peak, rescale * total + weights.sum(axis=2, keepdims=True), weighted

        zeros = jnp.zeros((heads, block, 1), jnp.float32)
        initial: tuple[jax.Array, ...] = zeros - jnp.inf, zeros, jnp.zeros(queries.shape, jnp.float32)
        _, total, weighted = each_block(add_keys, initial)
        return lax.dynamic_update_slice_in_dim(out, (weighted / total).swapaxes(0, 1).astype(out.dtype), start, 0)

    return each_block(attend_block, jnp.zeros((patches, heads, size), q.dtype))

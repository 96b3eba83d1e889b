"""The running softmax over pages, which is the inner loop of both Pallas attention kernels."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.triton import Ref, dot


def attend(
    q: jax.Array,
    pages: Ref,
    *,
    row: jax.Array,
    key_head: jax.Array,
    first: jax.Array | int,
    stop: jax.Array,
    last_visible: jax.Array | None,
    scale: float,
    key_block: int,
) -> tuple[jax.Array, jax.Array]:
    """Attend from queries [N, D] of one key head to positions first..stop of `row`, a range that is not empty.

    With `last_visible` [N], which lies within that range, a query sees no position beyond its own entry.
    Returns the output [N, D] and the log of the softmax's denominator [N], both float32.
    """

    def step(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        start = first + block * key_block
        positions = start + jnp.arange(key_block)
        live = positions < stop
        indices = triton.load(pages.table, (row, pl.ds(start, key_block)), live)
        index = triton.vectors(pages.keys, indices, key_head)
        keys = triton.load(pages.keys, index, live[:, None])
        visible = live[None, :] if last_visible is None else positions[None, :] <= last_visible[:, None]
        scores = jnp.where(visible, scale * dot(q, keys, transpose_b=True), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        values = triton.load(pages.values, index, live[:, None])
        weighted = rescale[:, None] * weighted + dot(weights.astype(values.dtype), values)
        return new_peak, rescale * total + weights.sum(axis=1), weighted

    # Every query sees position `first`, so its peak is finite from the first block on.
    initial = (jnp.full(len(q), -jnp.inf, jnp.float32), jnp.zeros(len(q), jnp.float32), jnp.zeros(q.shape, jnp.float32))
    peak, total, weighted = lax.fori_loop(0, triton.ceil_div(stop - first, key_block), step, initial)
    return weighted / total[:, None], peak + jnp.log(total)

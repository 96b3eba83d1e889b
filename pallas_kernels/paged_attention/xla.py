"""Paged attention in plain JAX: a running softmax over blocks of keys, for as many blocks as a row really has.

All arithmetic is float32, at a precision that keeps a GPU from rounding the operands to TF32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.paged_attention.table import TILE, WIDE_TILE, Pages, QueryTable
from pallas_kernels.rows import at, put

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_KEY_BLOCK = 128


def prefill(q: jax.Array, pages: Pages, table: QueryTable, scale: float) -> jax.Array:
    """One tile at a time. Shapes as in `paged_attention.prefill`."""
    scaled = q.astype(jnp.float32) * scale

    def attend_all(lengths: jax.Array, size: int, key_block: int, out: jax.Array) -> jax.Array:
        """For the tiles whose length is not 0."""
        offsets, (tiles,) = np.arange(size), jnp.nonzero(lengths, size=len(lengths))
        columns = table.start, lengths, table.row, table.position

        def step(index: jax.Array, out: jax.Array) -> jax.Array:
            start, length, row, position = (at(column, at(tiles, index)) for column in columns)
            # Indices past the end read as zeros and are not written.
            tokens = jnp.where(offsets < length, start + offsets, len(q))
            queries = scaled.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            result = _attend(queries, position + offsets, pages, row, position + length, key_block)
            return out.at[tokens].set(result, mode="drop", wrap_negative_indices=False)

        return lax.fori_loop(0, jnp.count_nonzero(lengths), step, out)

    out, lengths = jnp.zeros_like(scaled), jnp.asarray(table.length)
    if len(q) >= 2 * WIDE_TILE:
        # Gathering a block of keys costs about what the products of 32 queries with it do, so more should share it.
        is_wide = table.wide_length > TILE
        out = attend_all(jnp.where(is_wide, table.wide_length, 0), WIDE_TILE, 2 * _KEY_BLOCK, out)
        lengths = jnp.where(is_wide, 0, table.wide_length)
    return attend_all(lengths, TILE, _KEY_BLOCK, out).astype(q.dtype)


def decode(q: jax.Array, pages: Pages, rows: jax.Array, lengths: jax.Array, scale: float) -> jax.Array:
    """One live row at a time. Shapes as in `paged_attention.decode`."""
    scaled = q.astype(jnp.float32) * scale

    def step(index: jax.Array, out: jax.Array) -> jax.Array:
        row, length = at(rows, index), at(lengths, index)
        result = _attend(at(scaled, index)[None], length[None] - 1, pages, row, length, _KEY_BLOCK)
        return put(out, index, result)

    return lax.fori_loop(0, jnp.sum(lengths > 0), step, jnp.zeros_like(scaled)).astype(q.dtype)


def _attend(
    q: jax.Array, positions: jax.Array, pages: Pages, row: jax.Array, length: jax.Array, key_block: int
) -> jax.Array:
    """Scaled queries [N, H, D] at `positions` [N] over the first `length` >= 1 tokens of `row` -> [N, H, D]."""
    count, _, size = q.shape
    key_heads = pages.keys.shape[1]
    grouped = q.reshape(count, key_heads, -1, size).swapaxes(0, 1).reshape(key_heads, -1, size)
    last_visible = jnp.minimum(positions, length - 1).repeat(grouped.shape[1] // count)[:, None]

    def step(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        key_positions = block * key_block + np.arange(key_block)
        # Past the length, read the last real token again: its weight is 0, and a stale page could hold NaN.
        indices = _take(pages.table, (row, jnp.minimum(key_positions, length - 1)))
        scores = _einsum("hqd,nhd->hqn", grouped, _read_pages(pages.keys, indices))
        scores = jnp.where(key_positions <= last_visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=2, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = rescale * total + weights.sum(axis=2, keepdims=True)
        weighted = rescale * weighted + _einsum("hqn,nhd->hqd", weights, _read_pages(pages.values, indices))
        return new_peak, total, weighted

    zeros = jnp.zeros_like(grouped[:, :, :1])
    blocks = lax.div(length + (key_block - 1), key_block)
    _, total, weighted = lax.fori_loop(0, blocks, step, (zeros - jnp.inf, zeros, jnp.zeros_like(grouped)))
    return (weighted / total).reshape(key_heads, count, -1, size).swapaxes(0, 1).reshape(q.shape)


def _read_pages(pool: jax.Array, indices: jax.Array) -> jax.Array:
    return _take(pool, indices).astype(jnp.float32)


def _take(array: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

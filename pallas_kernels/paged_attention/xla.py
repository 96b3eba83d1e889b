"""Paged attention in plain JAX: a running softmax over blocks of keys, for as many blocks as a row really has.

All arithmetic is float32, at a precision that keeps a GPU from rounding the operands to TF32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import e4m3
from pallas_kernels.paged_attention.shared import SHARED_TILE, Prefix, SharedTable
from pallas_kernels.paged_attention.table import TILE, WIDE_TILE, Pages, QueryTable
from pallas_kernels.rows import at, put

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_KEY_BLOCK = 128
_SHARED_PART = 8  # queries; a tile's empty parts are skipped, so a small group pays for little padding

type State = tuple[jax.Array, ...]
"""By key head and query: the highest score, and relative to it the sums of the weights and of the weighted values."""


def prefill(q: jax.Array, pages: Pages, table: QueryTable, scale: float, prefix: Prefix | None) -> jax.Array:
    """One tile at a time. Shapes as in `paged_attention.prefill`."""
    scaled = q.astype(jnp.float32) * scale

    def attend_all(lengths: jax.Array, size: int, key_block: int, out: jax.Array) -> jax.Array:
        """For the tiles whose length is not 0."""
        offsets, (tiles,) = np.arange(size), jnp.nonzero(lengths, size=len(lengths))
        columns = table.start, lengths, table.row, table.position

        def step(index: jax.Array, out: jax.Array) -> jax.Array:
            start, length, row, position = (at(column, at(tiles, index)) for column in columns)
            tokens = jnp.where(offsets < length, start + offsets, len(q))
            before = jax.tree.map(partial(_gather, tokens), prefix)
            stop = position + length
            result = _attend(_gather(tokens, scaled), position + offsets, before, pages, row, stop, key_block)
            return _scatter(tokens, out, result)

        return lax.fori_loop(0, jnp.count_nonzero(lengths), step, out)

    out, lengths = jnp.zeros_like(scaled), jnp.asarray(table.length)
    if len(q) >= 2 * WIDE_TILE:
        # Gathering a block of keys costs about what the products of 32 queries with it do, so more should share it.
        is_wide = table.wide_length > TILE
        out = attend_all(jnp.where(is_wide, table.wide_length, 0), WIDE_TILE, 2 * _KEY_BLOCK, out)
        lengths = jnp.where(is_wide, 0, table.wide_length)
    return attend_all(lengths, TILE, _KEY_BLOCK, out).astype(q.dtype)


def decode(
    q: jax.Array, pages: Pages, rows: jax.Array, lengths: jax.Array, scale: float, prefix: Prefix | None
) -> jax.Array:
    """One live row at a time. Shapes as in `paged_attention.decode`."""
    scaled = q.astype(jnp.float32) * scale

    def step(index: jax.Array, out: jax.Array) -> jax.Array:
        row, length = at(rows, index), at(lengths, index)
        query, before = jax.tree.map(lambda array: at(array, index)[None], (scaled, prefix))
        return put(out, index, _attend(query, length[None] - 1, before, pages, row, length, _KEY_BLOCK))

    return lax.fori_loop(0, jnp.sum(lengths > 0), step, jnp.zeros_like(scaled)).astype(q.dtype)


def attend_shared(q: jax.Array, pages: Pages, table: SharedTable, scale: float) -> Prefix:
    """One tile at a time, each going on from its queries' earlier tiles. Shapes as in `attend_shared` of the API."""
    scaled, key_heads = q.astype(jnp.float32) * scale, pages.keys.shape[1]
    part = min(len(q), _SHARED_PART)
    offsets = np.arange(-(-min(len(q), SHARED_TILE) // part) * part).reshape(-1, part)
    by_key_head = jax.vmap(partial(_by_key_head, key_heads=key_heads))

    def attend_tile(tile: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        start, count, row, first, stop = (at(column, tile) for column in table[:5])
        tokens = jnp.where(offsets < count, _gather(start + offsets, jnp.asarray(table.query)), len(q))
        queries, out, peak = (by_key_head(_gather(tokens, array)) for array in (scaled, *results))

        def attend_block(block: jax.Array, state: State) -> State:
            positions, keys, values = _read_block(pages, row, first, stop, block, 2 * _KEY_BLOCK)

            def attend_part(index: jax.Array, state: State) -> State:
                own = tuple(at(array, index) for array in state)
                own = _absorb(own, at(queries, index), keys, values, positions < stop)
                return tuple(put(array, index, new) for array, new in zip(state, own, strict=True))

            return lax.fori_loop(0, _ceil_div(count, part), attend_part, state)

        blocks = _ceil_div(stop - first, 2 * _KEY_BLOCK)
        peak, total, weighted = lax.fori_loop(0, blocks, attend_block, (peak, jnp.ones_like(peak), out))
        found = (jax.vmap(partial(_by_query, count=part))(array) for array in (weighted / total, peak + jnp.log(total)))
        return tuple(_scatter(tokens, array, new) for array, new in zip(results, found, strict=True))

    empty = jnp.zeros_like(scaled), jnp.full((*q.shape[:2], 1), -jnp.inf, jnp.float32)
    out, log_total = lax.fori_loop(0, jnp.count_nonzero(table.length), attend_tile, empty)
    return Prefix(out, log_total[:, :, 0], jnp.asarray(table.covered))


def _attend(
    q: jax.Array,
    positions: jax.Array,
    prefix: Prefix | None,
    pages: Pages,
    row: jax.Array,
    stop: jax.Array,
    key_block: int,
) -> jax.Array:
    """Scaled queries [N, H, D] at `positions` [N] over what their `prefix` leaves of 0..stop in `row` -> [N, H, D]."""
    key_heads = pages.keys.shape[1]
    grouped = _by_key_head(q, key_heads)
    last_visible = jnp.minimum(positions, stop - 1).repeat(q.shape[1] // key_heads)[:, None]
    first: jax.Array | int = 0
    peak, weighted = jnp.full_like(grouped[:, :, :1], -jnp.inf), jnp.zeros_like(grouped)
    if prefix is not None:
        first = prefix.length[0]
        peak = jnp.where(first > 0, _by_key_head(prefix.log_total[:, :, None], key_heads), peak)
        weighted = jnp.where(first > 0, _by_key_head(prefix.out, key_heads), weighted)

    def step(block: jax.Array, state: State) -> State:
        key_positions, keys, values = _read_block(pages, row, first, stop, block, key_block)
        return _absorb(state, grouped, keys, values, key_positions <= last_visible)

    blocks = _ceil_div(stop - first, key_block)
    _, total, weighted = lax.fori_loop(0, blocks, step, (peak, jnp.ones_like(peak), weighted))
    return _by_query(weighted / total, len(q))


def _absorb(state: State, q: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> State:
    peak, total, weighted = state
    scores = jnp.where(visible, _einsum("hqd,nhd->hqn", q, keys), -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(axis=2, keepdims=True))
    weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
    total = rescale * total + weights.sum(axis=2, keepdims=True)
    return new_peak, total, rescale * weighted + _einsum("hqn,nhd->hqd", weights, values)


def _read_block(
    pages: Pages, row: jax.Array, first: jax.Array | int, stop: jax.Array, block: jax.Array, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The positions, keys and values of one block of first..stop."""
    positions = first + block * size + np.arange(size)
    # Past the end, read the last real token again: its weight is 0, and a stale page could hold NaN.
    indices = _take(pages.table, (row, jnp.minimum(positions, stop - 1)))
    return positions, _widen(_take(pages.keys, indices)), _widen(_take(pages.values, indices))


def _widen(block: jax.Array) -> jax.Array:
    return e4m3.widen(block) if block.dtype == jnp.uint8 else block.astype(jnp.float32)


def _by_key_head(array: jax.Array, key_heads: int) -> jax.Array:
    """[N, H, D] -> [key heads, N * H / key heads, D]."""
    count, _, size = array.shape
    return array.reshape(count, key_heads, -1, size).swapaxes(0, 1).reshape(key_heads, -1, size)


def _by_query(array: jax.Array, count: int) -> jax.Array:
    """The inverse of `_by_key_head`."""
    key_heads, _, size = array.shape
    return array.reshape(key_heads, count, -1, size).swapaxes(0, 1).reshape(count, -1, size)


def _gather(tokens: jax.Array, array: jax.Array) -> jax.Array:
    """Indices past the end read as zeros."""
    return array.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _scatter(tokens: jax.Array, array: jax.Array, rows: jax.Array) -> jax.Array:
    """Indices past the end are not written."""
    return array.at[tokens].set(rows, mode="drop", wrap_negative_indices=False)


def _take(array: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _ceil_div(count: jax.Array, size: int) -> jax.Array:
    return lax.div(count + (size - 1), size)

"""Attention to shared positions in Pallas: a program reads a span of the keys once, for all queries of a tile."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention import pallas_spans
from pallas_kernels.paged_attention.pallas_softmax import MAX_FLOAT16_KEYS, Keys, addressable, attend, attend_in_float16
from pallas_kernels.paged_attention.shared import SHARED_TILE, Prefix, SharedTable
from pallas_kernels.paged_attention.table import Pages
from pallas_kernels.tiles import AttentionSharedTiles, choose
from pallas_kernels.triton import Ref

_BLOCK_PAIRS = 128  # their products take less time than reading the keys does
_MAX_PAIRS = 2 * _BLOCK_PAIRS
_MAX_FLOAT32_OUTPUTS = 2**15  # half of a multiprocessor's registers


def attend_shared(
    q: jax.Array,
    pages: Pages,
    table: SharedTable,
    scale: float,
    *,
    interpret: bool,
    tiles: AttentionSharedTiles | None = None,
) -> Prefix:
    """q [T, H, D]."""
    tiles = tiles or choose(AttentionSharedTiles, "paged_attention_shared", q.dtype)
    tokens, heads, size = q.shape
    key_heads = pages.keys.shape[1]
    tile_size, target = min(tokens, SHARED_TILE), pl.cdiv(tiles.programs, key_heads)
    pairs = tile_size * heads // key_heads
    most = min(tiles.query_block * 256 // size, _MAX_PAIRS if q.dtype == jnp.bfloat16 else _BLOCK_PAIRS)
    widest = min(most, max(pl.next_power_of_2(pairs), triton.MIN_DOT_SIZE))
    block = min(widest, _BLOCK_PAIRS)

    spans, splits = pallas_spans.cut(jnp.asarray(table.first), jnp.asarray(table.stop), target)
    # A member has a result for each span of its tile. Those of one query lie together, which is how they are merged.
    member_splits = splits[table.tile]
    by_rank, by_query = (
        jnp.zeros(length, jnp.int32).at[indices].add(member_splits, mode="drop", wrap_negative_indices=False)
        for length, indices in ((len(table.rank), table.rank), (tokens, table.query))
    )
    first_results = (jnp.cumsum(by_rank) - by_rank)[table.rank]
    num_results = tile_size * target + len(table.query)

    outs, log_totals = triton.launch(
        partial(_attend_span, scale=scale, block=block, doubles=widest > block, key_block=tiles.key_block),
        name="paged_attention_shared",
        grid=(pl.cdiv(pairs, block), key_heads, len(spans.owner)),
        outputs=(
            jax.ShapeDtypeStruct((num_results, heads, size), jnp.float32),
            jax.ShapeDtypeStruct((num_results, heads), jnp.float32),
        ),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(spans, table, first_results, q, addressable(pages))
    out, log_total = pallas_spans.merge(outs, log_totals, by_query, None, jnp.float32, interpret=interpret)
    return Prefix(out, log_total, jnp.asarray(table.covered))


def _attend_span(
    spans: Ref,
    table: Ref,
    first_results_ref: Ref,
    q_ref: Ref,
    pages: Ref,
    outs_ref: Ref,
    log_totals_ref: Ref,
    *,
    scale: float,
    block: int,
    doubles: bool,
    key_block: int,
) -> None:
    """One span of one key head, for one block of its tile's pairs of a member and a head.

    With `doubles`, the first of every two programs takes both their blocks if it can, and the second then does nothing.
    Writes outs [results, H, D] and log_totals [results, H]. A loop over spans would cost registers that are not there.
    """
    index, key_head, span = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    size, group = q_ref.shape[2], q_ref.shape[1] // pages.keys.shape[1]
    tile, first, stop = spans.owner[span], spans.first[span], spans.stop[span]
    first_pair, stop_pair = table.start[tile] * group + index * block, (table.start[tile] + table.length[tile]) * group

    def attend_pairs(count: int) -> None:
        pairs = first_pair + jnp.arange(count)
        members, heads, live = lax.div(pairs, group), key_head * group + lax.rem(pairs, group), pairs < stop_pair
        queries = triton.load(table.query, (members,), live)
        q = triton.load(q_ref, triton.vectors(q_ref, queries, heads), live[:, None])
        # The interpreter writes a masked element back, so it must not have the address of a live one.
        unused = outs_ref.shape[0]
        results = jnp.where(live, triton.load(first_results_ref, (members,), live) + spans.split[span], unused)
        keys = Keys(pages, table.row[tile], key_head, first, stop, key_block)
        out, log_total = (attend_in_float16 if count * size > _MAX_FLOAT32_OUTPUTS else attend)(q, keys, scale)
        live = results < unused  # the same mask; kept through the loop, it would spill registers
        triton.store(outs_ref, triton.vectors(outs_ref, results, heads), out, live[:, None])
        triton.store(log_totals_ref, (results, heads), log_total, live)

    has_work = (first < stop) & (first_pair < stop_pair)
    if doubles:
        is_first = lax.rem(index, 2) == 0
        together = ~is_first | (first_pair + block < stop_pair)
        if 2 * block * size > _MAX_FLOAT32_OUTPUTS:
            together &= stop - first <= MAX_FLOAT16_KEYS
        pl.when(has_work & together & is_first)(partial(attend_pairs, 2 * block))
        has_work &= ~together
    pl.when(has_work)(partial(attend_pairs, block))

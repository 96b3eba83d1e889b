"""Causal attention for tiles of packed queries in Pallas."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention.pallas_softmax import Keys, addressable, attend
from pallas_kernels.paged_attention.shared import Prefix
from pallas_kernels.paged_attention.table import TILE, Pages, QueryTable
from pallas_kernels.tiles import AttentionPrefillTiles, choose
from pallas_kernels.triton import Ref

# Programs beyond one per full tile, for the partly filled tiles that end the runs.
_SPARE_PROGRAMS = 32
_PREFIX_COLUMNS = 32


def prefill(
    q: jax.Array,
    pages: Pages,
    table: QueryTable,
    scale: float,
    *,
    interpret: bool,
    prefix: Prefix | None = None,
    tiles: AttentionPrefillTiles | None = None,
) -> jax.Array:
    """q [T, H, D] -> [T, H, D]."""
    tokens, heads, _ = q.shape
    key_heads = pages.keys.shape[1]
    pairs = TILE * heads // key_heads
    tiles = tiles or choose(AttentionPrefillTiles, "paged_attention_prefill", q.dtype)
    query_block = min(tiles.query_block, pl.next_power_of_2(pairs))
    (out,) = triton.launch(
        partial(_prefill, scale=scale, query_block=query_block, key_block=tiles.key_block, interpret=interpret),
        name="paged_attention_prefill",
        grid=(pl.cdiv(pairs, query_block), key_heads, min(len(table.start), tokens // TILE + _SPARE_PROGRAMS)),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(table, q, addressable(pages), prefix)
    return out


def _prefill(
    table: Ref,
    q_ref: Ref,
    pages: Ref,
    prefix: Ref,
    out_ref: Ref,
    *,
    scale: float,
    query_block: int,
    key_block: int,
    interpret: bool,
) -> None:
    """One key head and one block of the (token, head in the group) pairs of some tiles.

    Numbering the pairs token by token lets a group of any size share each read of the keys, and lets a short run
    fill one block instead of a sliver of one per head.
    """
    first_pair, key_head = pl.program_id(0) * query_block, pl.program_id(1)
    group = q_ref.shape[1] // pages.keys.shape[1]

    def attend_tile(tile: jax.Array) -> None:
        start, length, row, position = (column[tile] for column in table[:4])

        @pl.when(first_pair < length * group)
        def _() -> None:
            pairs = first_pair + jnp.arange(query_block)
            offsets = lax.div(pairs, group)
            tokens, heads, live = start + offsets, key_head * group + lax.rem(pairs, group), offsets < length
            index = triton.vectors(q_ref, tokens, heads)
            stop = position + jnp.minimum(length, triton.ceil_div(first_pair + query_block, group))
            first = 0 if prefix is None else prefix.length[start]
            out, log_total = attend(
                triton.load(q_ref, index, live[:, None]),
                Keys(pages, row, key_head, first, stop, key_block),
                scale,
                last_visible=jnp.minimum(position + offsets, stop - 1),
            )
            if prefix is None:
                triton.store(out_ref, index, out, live[:, None])
                return
            lead = log_total - triton.load(prefix.log_total, (tokens, heads), live & (first > 0))
            triton.store(out_ref, index, out * jnp.where(first > 0, jax.nn.sigmoid(lead), 1)[:, None], live[:, None])

            @pl.when(first > 0)
            def _() -> None:
                """In narrow parts, and through memory, as the registers have no room for a second output."""
                triton.barrier(interpret=interpret)
                for column in range(0, q_ref.shape[2], _PREFIX_COLUMNS):
                    part = (*index[:2], column + jnp.arange(_PREFIX_COLUMNS)[None, :])
                    own, before = (triton.load(ref, part, live[:, None]) for ref in (out_ref, prefix.out))
                    triton.store(out_ref, part, own + jax.nn.sigmoid(-lead)[:, None] * before, live[:, None])

    triton.for_each_item(table.num_tiles[0], attend_tile, axis=2)

"""Attention for one query per row in Pallas: attend to spans of the keys in parallel, then merge the spans.

A fixed number of programs is divided among the rows that are live in this step, and each row's share divides its real
length. One long row therefore fills the GPU even when it is padded to a large batch.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention.pallas_softmax import attend
from pallas_kernels.paged_attention.table import Pages
from pallas_kernels.tiles import AttentionDecodeTiles, choose
from pallas_kernels.triton import Ref

_MAX_SPLITS = 64
_MERGE_BLOCK = 16  # spans
_MAX_MERGE_PROGRAMS = 64  # per head
_SPAN_UNIT = 64  # keys; a shorter span would cost more to merge than to read


def decode(
    q: jax.Array,
    pages: Pages,
    rows: jax.Array,
    lengths: jax.Array,
    scale: float,
    *,
    interpret: bool,
    tiles: AttentionDecodeTiles | None = None,
) -> jax.Array:
    """q [R, H, D]; rows, lengths [R] -> like q."""
    tiles = tiles or choose(AttentionDecodeTiles, "paged_attention_decode", q.dtype)
    count, heads, size = q.shape
    key_heads = pages.keys.shape[1]
    spans = max(count, min(count * _MAX_SPLITS, tiles.programs // key_heads))
    live_rows = jnp.sum(lengths > 0, keepdims=True)
    splits = jnp.minimum(spans // jnp.maximum(live_rows, 1), _MAX_SPLITS)
    partial_outs, log_totals = triton.launch(
        partial(_attend_span, scale=scale, key_block=tiles.key_block),
        name="paged_attention_decode",
        grid=(key_heads, pl.cdiv(heads // key_heads, triton.MIN_DOT_SIZE), spans),
        outputs=(
            jax.ShapeDtypeStruct((spans, heads, size), jnp.float32),
            jax.ShapeDtypeStruct((spans, heads), jnp.float32),
        ),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(splits, rows, lengths, q, pages)
    (out,) = triton.launch(
        _merge_spans,
        name="paged_attention_merge",
        grid=(heads, min(count, _MAX_MERGE_PROGRAMS)),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        warps=4,
        interpret=interpret,
    )(splits, live_rows, lengths, partial_outs, log_totals)
    return out


def _span_length(length: jax.Array, splits: jax.Array) -> jax.Array:
    return triton.ceil_div(length, splits * _SPAN_UNIT) * _SPAN_UNIT


def _attend_span(
    splits_ref: Ref,
    rows_ref: Ref,
    lengths_ref: Ref,
    q_ref: Ref,
    pages: Ref,
    outs_ref: Ref,
    log_totals_ref: Ref,
    *,
    scale: float,
    key_block: int,
) -> None:
    """Up to 16 heads of one group over one span. Writes outs [spans, H, D] and log_totals [spans, H].

    Query r owns `splits` spans from r * splits on. Those that start past its length are neither written nor merged.
    """
    key_head, first_member, span = pl.program_id(0), pl.program_id(1) * triton.MIN_DOT_SIZE, pl.program_id(2)
    count, group = q_ref.shape[0], q_ref.shape[1] // pages.keys.shape[1]
    splits = splits_ref[0]
    query = lax.div(span, splits)
    length = jnp.where(query < count, lengths_ref[jnp.minimum(query, count - 1)], 0)
    span_length = _span_length(length, splits)
    first = lax.rem(span, splits) * span_length

    @pl.when(first < length)
    def _() -> None:
        heads = pl.ds(key_head * group + first_member, triton.MIN_DOT_SIZE)
        live = first_member + jnp.arange(triton.MIN_DOT_SIZE) < group
        out, log_total = attend(
            triton.load(q_ref, (query, heads), live[:, None]),
            pages,
            row=rows_ref[query],
            key_head=key_head,
            first=first,
            stop=jnp.minimum(first + span_length, length),
            last_visible=None,
            scale=scale,
            key_block=key_block,
        )
        triton.store(outs_ref, (span, heads), out, live[:, None])
        triton.store(log_totals_ref, (span, heads), log_total, live)


def _merge_spans(
    splits_ref: Ref, live_rows_ref: Ref, lengths_ref: Ref, outs_ref: Ref, log_totals_ref: Ref, out_ref: Ref
) -> None:
    """One head of some queries: the mean of their spans' outputs, weighted by each span's share of the softmax."""
    head, splits = pl.program_id(0), splits_ref[0]

    def merge(query: jax.Array) -> None:
        length = lengths_ref[query]
        written = triton.ceil_div(length, _span_length(length, splits))

        def read_log_totals(first: jax.Array | int, count: int) -> jax.Array:
            live = first + jnp.arange(count) < written
            found = triton.load(log_totals_ref, (pl.ds(query * splits + first, count), head), live)
            return jnp.where(live, found, -jnp.inf)

        log_totals = read_log_totals(0, _MAX_SPLITS)
        peak = log_totals.max()

        def add_block(block: jax.Array, merged: jax.Array) -> jax.Array:
            first = block * _MERGE_BLOCK
            live = first + jnp.arange(_MERGE_BLOCK) < written
            outs = triton.load(outs_ref, (pl.ds(query * splits + first, _MERGE_BLOCK), head), live[:, None])
            return merged + (jnp.exp(read_log_totals(first, _MERGE_BLOCK) - peak)[:, None] * outs).sum(axis=0)

        zeros = jnp.zeros(out_ref.shape[2], jnp.float32)
        merged = lax.fori_loop(0, triton.ceil_div(written, _MERGE_BLOCK), add_block, zeros)
        out_ref[query, head, :] = (merged / jnp.exp(log_totals - peak).sum()).astype(out_ref.dtype)

    triton.for_each_item(live_rows_ref[0], merge, axis=1)

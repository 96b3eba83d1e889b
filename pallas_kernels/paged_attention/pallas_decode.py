"""Attention for one query per row in Pallas: attend to spans of the keys in parallel, then merge the spans."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention import pallas_spans
from pallas_kernels.paged_attention.pallas_softmax import Keys, addressable, attend
from pallas_kernels.paged_attention.shared import Prefix
from pallas_kernels.paged_attention.table import Pages
from pallas_kernels.tiles import AttentionDecodeTiles, choose
from pallas_kernels.triton import Ref


def decode(
    q: jax.Array,
    pages: Pages,
    rows: jax.Array,
    lengths: jax.Array,
    scale: float,
    *,
    interpret: bool,
    prefix: Prefix | None = None,
    tiles: AttentionDecodeTiles | None = None,
) -> jax.Array:
    """q [R, H, D]; rows, lengths [R] -> like q."""
    tiles = tiles or choose(AttentionDecodeTiles, "paged_attention_decode", q.dtype)
    count, heads, size = q.shape
    key_heads = pages.keys.shape[1]
    first = jnp.zeros_like(lengths) if prefix is None else prefix.length[:count]
    spans, splits = pallas_spans.cut(first, lengths, pl.cdiv(tiles.programs, key_heads))
    outs, log_totals = triton.launch(
        partial(_attend_span, scale=scale, key_block=tiles.key_block),
        name="paged_attention_decode",
        grid=(key_heads, pl.cdiv(heads // key_heads, triton.MIN_DOT_SIZE), len(spans.owner)),
        outputs=(
            jax.ShapeDtypeStruct((len(spans.owner), heads, size), jnp.float32),
            jax.ShapeDtypeStruct((len(spans.owner), heads), jnp.float32),
        ),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(spans, rows, q, addressable(pages))
    return pallas_spans.merge(outs, log_totals, splits, prefix, q.dtype, interpret=interpret)[0]


def _attend_span(
    spans: Ref,
    rows_ref: Ref,
    q_ref: Ref,
    pages: Ref,
    outs_ref: Ref,
    log_totals_ref: Ref,
    *,
    scale: float,
    key_block: int,
) -> None:
    """Up to 16 heads of one key head over one span. Writes outs [spans, H, D] and log_totals [spans, H]."""
    key_head, first_head, span = pl.program_id(0), pl.program_id(1) * triton.MIN_DOT_SIZE, pl.program_id(2)
    group = q_ref.shape[1] // pages.keys.shape[1]
    query, first, stop = spans.owner[span], spans.first[span], spans.stop[span]

    @pl.when(first < stop)
    def _() -> None:
        heads = pl.ds(key_head * group + first_head, triton.MIN_DOT_SIZE)
        live = first_head + jnp.arange(triton.MIN_DOT_SIZE) < group
        keys = Keys(pages, rows_ref[query], key_head, first, stop, key_block)
        out, log_total = attend(triton.load(q_ref, (query, heads), live[:, None]), keys, scale)
        triton.store(outs_ref, (span, heads), out, live[:, None])
        triton.store(log_totals_ref, (span, heads), log_total, live)

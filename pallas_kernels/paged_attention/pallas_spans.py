"""Long ranges of keys are cut into spans, which programs attend to side by side. A second kernel merges the spans."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention.shared import Prefix
from pallas_kernels.triton import Ref

MAX_SPLITS = 64
_SPAN_UNIT = 64  # keys; a shorter span would cost more to merge than to read
_MAX_MERGE_PROGRAMS = 64  # per head


class Spans(NamedTuple):
    """In the order of their ranges. In a span that is not in use, `first` is not below `stop`."""

    owner: jax.Array  # [spans] its range
    split: jax.Array  # [spans] its place in that range
    first: jax.Array  # [spans]
    stop: jax.Array  # [spans]


def cut(first: jax.Array, stop: jax.Array, target: int) -> tuple[Spans, jax.Array]:
    """Cut the ranges first..stop [N] into about `target` spans of like length. Also returns each range's count.

    The cut follows the real lengths, so a long range is split however many short ones or empty ones stand beside it.
    No span is shorter than a `target`-th of all keys unless it is one of a range's equal parts, so a range has at most
    one span more than its share.
    """
    lengths = jnp.maximum(stop - first, 0)
    # Each range rounds its count up. A few spans too many would take the GPU a whole round more.
    share = jnp.maximum(target + 1 - jnp.count_nonzero(lengths), pl.cdiv(target, 2))
    longest = jnp.maximum(triton.ceil_div(lengths.sum(), jnp.minimum(share, target)), 1)
    wanted = jnp.clip(triton.ceil_div(lengths, longest), 1, MAX_SPLITS)
    span_lengths = jnp.maximum(triton.ceil_div(lengths, wanted * _SPAN_UNIT), 1) * _SPAN_UNIT
    splits = triton.ceil_div(lengths, span_lengths)
    ends = jnp.cumsum(splits)

    indices = jnp.arange(min(target + len(lengths), MAX_SPLITS * len(lengths)))
    owner = jnp.sum(indices[:, None] >= ends[:-1], axis=1)
    split = indices - (ends - splits)[owner]
    # The spans that are not in use count on from the last range, and could overflow its positions.
    span_first = first[owner] + jnp.minimum(split, MAX_SPLITS) * span_lengths[owner]
    return Spans(owner, split, span_first, jnp.minimum(span_first + span_lengths[owner], stop[owner])), splits


def merge(
    outs: jax.Array,
    log_totals: jax.Array,
    counts: jax.Array,
    prefix: Prefix | None,
    dtype: jax.typing.DTypeLike,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Join each query's spans, and its prefix, weighting each by its share of the softmax.

    outs [spans, H, D] and log_totals [spans, H] hold counts[0] spans of query 0, then counts[1] of query 1, and so on.
    Returns the output [Q, H, D] in `dtype` and its log total [Q, H], unspecified for a query with no span.
    """
    _, heads, size = outs.shape
    num_queries = jnp.max(jnp.where(counts > 0, 1 + jnp.arange(len(counts)), 0), keepdims=True)
    out, log_total = triton.launch(
        _merge,
        name="paged_attention_merge",
        grid=(heads, min(len(counts), _MAX_MERGE_PROGRAMS)),
        outputs=(
            jax.ShapeDtypeStruct((len(counts), heads, size), dtype),
            jax.ShapeDtypeStruct((len(counts), heads), jnp.float32),
        ),
        warps=4,
        interpret=interpret,
    )(num_queries, counts, jnp.cumsum(counts), outs, log_totals, prefix)
    return out, log_total


def _merge(
    num_queries_ref: Ref,
    counts_ref: Ref,
    ends_ref: Ref,
    outs_ref: Ref,
    log_totals_ref: Ref,
    prefix: Ref,
    out_ref: Ref,
    log_total_ref: Ref,
) -> None:
    """One head of some queries."""
    head = pl.program_id(0)
    block_size = 32 if out_ref.shape[2] > 64 else 16  # spans; with other sizes, the compiler spills on an A100

    def merge_query(query: jax.Array) -> None:
        count, end = counts_ref[query], ends_ref[query]

        def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            first = end - count + block * block_size
            index, live = (pl.ds(first, block_size), head), first + jnp.arange(block_size) < end
            log_totals = jnp.where(live, triton.load(log_totals_ref, index, live), -jnp.inf)
            new_peak = jnp.maximum(peak, log_totals.max())
            weights, rescale = jnp.exp(log_totals - new_peak), jnp.exp(peak - new_peak)
            added = (weights[:, None] * triton.load(outs_ref, index, live[:, None])).sum(axis=0)
            return new_peak, rescale * total + weights.sum(), rescale * weighted + added

        initial = jnp.float32(-jnp.inf), jnp.float32(1), jnp.zeros(out_ref.shape[2], jnp.float32)
        if prefix is not None:
            shares = prefix.length[query] > 0
            out = triton.load(prefix.out, (query, head), jnp.broadcast_to(shares, out_ref.shape[2:]))
            initial = jnp.where(shares, prefix.log_total[query, head], -jnp.inf), initial[1], out
        peak, total, weighted = lax.fori_loop(0, triton.ceil_div(count, block_size), add_block, initial)
        out_ref[query, head, :] = (weighted / total).astype(out_ref.dtype)
        log_total_ref[query, head] = peak + jnp.log(total)

    triton.for_each_item(num_queries_ref[0], merge_query, axis=1)

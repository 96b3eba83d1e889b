"""The running softmax over pages, which is the inner loop of the Pallas attention kernels."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.paged_attention.table import Pages
from pallas_kernels.triton import Ref, dot

MAX_FLOAT16_KEYS = 1152

type State = tuple[jax.Array, jax.Array, jax.Array]
"""For N queries: the highest score [N], and relative to it the sum of the weights [N] and of the weighted values."""


class Keys(NamedTuple):
    """Positions first..stop of a row of the page table, for one key head. The range is not empty."""

    pages: Ref
    row: jax.Array
    head: jax.Array
    first: jax.Array | int
    stop: jax.Array
    block_size: int

    @property
    def num_blocks(self) -> jax.Array:
        return triton.ceil_div(self.stop - self.first, self.block_size)

    def block(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Its positions, whether each is in the range, and their pages."""
        start = self.first + index * self.block_size
        positions = start + jnp.arange(self.block_size)
        live = positions < self.stop
        return positions, live, triton.load(self.pages.table, (self.row, pl.ds(start, self.block_size)), live)


def addressable(pages: Pages) -> Pages:
    """As a kernel must take them."""
    return pages._replace(keys=triton.addressable(pages.keys), values=triton.addressable(pages.values))


def attend(
    q: jax.Array, keys: Keys, scale: float, *, last_visible: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Attend from queries [N, D] to `keys`.

    With `last_visible` [N], which lies within the range, a query sees no position beyond its own entry.
    Returns the output [N, D] and the log of the softmax's denominator [N], both float32.
    """

    def step(block: jax.Array, state: State) -> State:
        peak, total, weighted = state
        positions, live, pages = keys.block(block)
        index = triton.vectors(keys.pages.keys, pages, keys.head)
        scores = scale * dot(q, _read(keys.pages.keys, index, live, q.dtype), transpose_b=True)
        visible = live[None, :] if last_visible is None else positions[None, :] <= last_visible[:, None]
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        values = _read(keys.pages.values, index, live, q.dtype)
        weighted = rescale[:, None] * weighted + dot(weights.astype(values.dtype), values)
        return new_peak, rescale * total + weights.sum(axis=1), weighted

    # Every query sees the first position, so its peak is finite from the first block on.
    peak, total, weighted = lax.fori_loop(0, keys.num_blocks, step, _empty(*q.shape))
    return weighted / total[:, None], peak + jnp.log(total)


def attend_in_float16(q: jax.Array, keys: Keys, scale: float) -> tuple[jax.Array, jax.Array]:
    """As `attend`, for so many bfloat16 queries that float32 outputs would fill all registers of a multiprocessor.

    It sums the weighted values in float16, which has three bits more than the bfloat16 result. After a key that takes
    nearly all the weight, each later product can be lost to rounding, which MAX_FLOAT16_KEYS holds to about 1% in all.
    Powers of two, which add no rounding, keep the sum of the weights just under 1. So the sum cannot outgrow the
    values, and only a value beyond 65,504 gives an output that is not finite.
    """

    def step(block: jax.Array, state: State) -> State:
        exponent, total, weighted = state
        _, live, pages = keys.block(block)
        index = triton.vectors(keys.pages.keys, pages, keys.head)
        scores = scale / math.log(2) * dot(q, _read(keys.pages.keys, index, live, q.dtype), transpose_b=True)
        scores = jnp.where(live[None, :], scores, -jnp.inf)
        peak = jnp.maximum(exponent, jnp.ceil(scores.max(axis=1)))
        weights = jnp.exp2(scores - peak[:, None])
        total = jnp.exp2(exponent - peak) * total + weights.sum(axis=1)
        shift = jnp.ceil(jnp.log2(total))
        shrink, kept = jnp.exp2(-shift), jnp.exp2(exponent - peak - shift)
        values = _read(keys.pages.values, index, live, jnp.float16)
        kept, weights = (x.astype(jnp.float16) for x in (kept[:, None], weights * shrink[:, None]))
        added = jnp.dot(weights, values, preferred_element_type=jnp.float16)
        return peak + shift, total * shrink, kept * weighted + added

    exponent, total, weighted = lax.fori_loop(0, keys.num_blocks, step, _empty(*q.shape, dtype=jnp.float16))
    out = weighted * (1 / total)[:, None].astype(jnp.float16)  # widened first, it would not fit either
    return out.astype(jnp.float32), exponent * math.log(2) + jnp.log(total)


def _read(pool: Ref, index: tuple[jax.Array, ...], live: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """[N, D] in `dtype`."""
    block = triton.load(pool, index, live[:, None])
    if block.dtype == jnp.uint8:
        return triton.e4m3_to_float(block, dtype, keep_nan=True)
    if block.dtype == jnp.uint16:
        # Joined as bytes or as bfloat16, the pairs make some kernels spill registers on an H100.
        halves = (half.astype(jnp.uint8) for half in (block, block >> 8))
        block = triton.interleave(*(triton.e4m3_to_float(half, jnp.float16, keep_nan=True) for half in halves))
    return block if block.dtype == dtype else block.astype(jnp.float32).astype(dtype)


def _empty(count: int, size: int, *, dtype: jax.typing.DTypeLike = jnp.float32) -> State:
    return jnp.full(count, -jnp.inf, jnp.float32), jnp.zeros(count, jnp.float32), jnp.zeros((count, size), dtype)

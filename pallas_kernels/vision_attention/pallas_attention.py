"""Vision attention in one Pallas launch. A program takes a block of one head's queries through all the live keys.

A tile's sides are powers of two, so a head is taken in two pieces if that pads it less: 72 as 64 and 16, not as 128.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.triton import MIN_DOT_SIZE, Ref


class _Tiles(NamedTuple):
    query_block: int
    key_block: int
    warps: int
    stages: int


_BFLOAT16 = _Tiles(128, 64, 8, 3)
_WIDE_BFLOAT16 = _Tiles(64, 32, 8, 2)  # for heads above 128, whose buffers would not fit an L40S's shared memory
_FLOAT32 = _Tiles(32, 16, 8, 1)  # exact products hold whole operand rows in registers


def attend(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array, *, interpret: bool) -> jax.Array:
    """q, k, v [H, N, D]; a scalar length -> [N, H, D]."""
    heads, patches, size = q.shape
    tiles = _FLOAT32 if q.dtype == jnp.float32 else _BFLOAT16 if size <= 128 else _WIDE_BFLOAT16
    (out,) = triton.launch(
        partial(_attend, query_block=tiles.query_block, key_block=tiles.key_block),
        name="vision_attention",
        # Programs that run together then read one head's keys, which stay in the cache.
        grid=(pl.cdiv(patches, tiles.query_block), heads),
        outputs=(jax.ShapeDtypeStruct((patches, heads, size), q.dtype),),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(length[None], q, k, v)
    return out


def _pieces(size: int) -> list[pl.Slice]:
    """Spans of features that cover a head. The last may pass its end."""
    whole = max(MIN_DOT_SIZE, pl.next_power_of_2(size))
    half = whole // 2
    rest = max(MIN_DOT_SIZE, pl.next_power_of_2(size - half)) if size > MIN_DOT_SIZE else half
    return [pl.Slice(0, half), pl.Slice(half, rest)] if rest < half else [pl.Slice(0, whole)]


def _attend(
    length_ref: Ref, q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, *, query_block: int, key_block: int
) -> None:
    """Writes the live rows of out[query_block, one head, D]."""
    first, head, length, size = pl.program_id(0) * query_block, pl.program_id(1), length_ref[0], q_ref.shape[2]
    pieces = _pieces(size)
    scale = size**-0.5 * math.log2(math.e)  # a GPU's own exponential has base 2

    def cells(start: jax.Array, count: int, piece: pl.Slice) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Indices of rows [count, 1] and of features [1, piece], and which of their pairs exist."""
        rows, features = start + jnp.arange(count)[:, None], piece.start + jnp.arange(piece.size)[None, :]
        return rows, features, (rows < length) & (features < size)

    def read(ref: Ref, start: jax.Array, count: int) -> list[jax.Array]:
        places = (cells(start, count, piece) for piece in pieces)
        return [triton.load(ref, (head, rows, features), live) for rows, features, live in places]

    @pl.when(first < length)
    def _() -> None:
        queries = read(q_ref, first, query_block)

        def add_keys(block: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            peak, total, weighted = carry
            start = block * key_block
            pairs = zip(queries, read(k_ref, start, key_block), strict=True)
            scores, *rest = (triton.dot(q, k, transpose_b=True) for q, k in pairs)
            scores = jnp.where(start + jnp.arange(key_block)[None, :] < length, scale * sum(rest, scores), -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, rescale = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            rounded = weights.astype(v_ref.dtype)
            pairs = zip(weighted, read(v_ref, start, key_block), strict=True)
            weighted = [rescale[:, None] * earlier + triton.dot(rounded, values) for earlier, values in pairs]
            return new_peak, rescale * total + weights.sum(axis=1), weighted

        # The first key is live, so every peak is finite from the first block on.
        zeros = jnp.zeros(query_block, jnp.float32)
        initial = zeros - jnp.inf, zeros, [jnp.zeros(q.shape, jnp.float32) for q in queries]
        _, total, weighted = lax.fori_loop(0, triton.ceil_div(length, key_block), add_keys, initial)
        for piece, sums in zip(pieces, weighted, strict=True):
            rows, features, live = cells(first, query_block, piece)
            triton.store(out_ref, (rows, head, features), sums / total[:, None], live)

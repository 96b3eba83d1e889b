"""The frame of a chunked scan in two Pallas kernels, which a rule fills with its arithmetic.

`prepare` builds what needs no state, for all chunks in parallel. `walk` carries the state through them. What passes
between the two is indexed by token, so its size does not depend on the number of chunks.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import CHUNK, MAX_LANES, ChunkTable
from pallas_kernels.tiles import ScanTiles
from pallas_kernels.triton import Ref, dot, fine_dot

# Entries of the table in which the walk looks for the end of a segment. A longer segment takes several turns.
_LOOKAHEAD = 64
# Tiles are chosen at this key size. A larger one would not fit their registers or shared memory.
_TILED_KEY_SIZE = 128


class Chunk:
    """Inside a kernel, one chunk's rows of the arrays [T, ...]. The `size - length` rows after them read as zeros."""

    def __init__(self, start: jax.Array, remaining: jax.Array, tiles: ScanTiles) -> None:
        """`remaining` counts the tokens of the segment from `start` on, and is at least 1."""
        self.start, self.length, self.size = start, jnp.minimum(remaining, tiles.chunk), tiles.chunk
        self._key_block = tiles.prepare_key_block
        self._rows, self._live = pl.ds(start, self.size), jnp.arange(self.size) < remaining

    def read(self, ref: Ref, *index: Any) -> jax.Array:
        """`ref[rows, head]` or `ref[rows, head, columns]`."""
        return triton.load(ref, (self._rows, *index), self._mask(ref))

    def write(self, ref: Ref, *index: Any, value: jax.Array) -> None:
        triton.store(ref, (self._rows, *index), value, self._mask(ref))

    def _mask(self, ref: Ref) -> jax.Array:
        return self._live if len(ref.shape) == 2 else self._live[:, None]

    def times_keys(self, ref: Ref, k_ref: Ref, key_head: jax.Array) -> jax.Array:
        """Q K^T or K K^T in float32 [size, size], from two arrays [T, Hk, Dk]."""
        key_block = min(self._key_block, k_ref.shape[2])

        def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
            columns = pl.ds(block * key_block, key_block)
            left, right = (self.read(x, key_head, columns) for x in (ref, k_ref))
            return total + dot(left, right, transpose_b=True)

        blocks = k_ref.shape[2] // key_block
        return lax.fori_loop(0, blocks, add_block, jnp.zeros((self.size, self.size), jnp.float32))


def decays(log_gate: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Products of a chunk's gates, from log_gate [size].

    G[i, j] covers tokens j < t <= i, and is 0 for j > i. `before[i]` covers t <= i, and `after[j]` covers t > j.
    """
    i, j = jnp.arange(len(log_gate))[:, None], jnp.arange(len(log_gate))[None, :]
    # Each span is summed by itself: a difference of two running sums would lose a weak gate that follows strong ones.
    spans = jnp.where(i > j, log_gate[:, None], 0.0)
    decay = jnp.where(i >= j, jnp.exp(jnp.cumsum(spans, axis=0)), 0.0)
    return decay, jnp.exp(jnp.cumsum(log_gate)), jnp.exp(spans.sum(axis=0))


def prepare(
    prepare_chunk: Callable[..., None],
    tiles: ScanTiles,
    table: ChunkTable,
    inputs: Sequence[jax.Array],
    outputs: Sequence[Any],
    *,
    name: str,
    interpret: bool,
) -> Sequence[Any]:
    """Fill `outputs`, shapes [T, heads, ...] or lists of them, by `prepare_chunk(chunk, head, *refs)`."""
    tokens, heads = jax.tree.leaves(outputs)[0].shape[:2]
    pieces = CHUNK // tiles.chunk  # of each entry of the table

    def kernel(table: Ref, *refs: Ref) -> None:
        head, entries = pl.program_id(0), table.lane_bounds[table.lane_bounds.shape[0] - 1]

        def prepare_piece(piece: jax.Array) -> None:
            entry, offset = lax.div(piece, pieces), lax.rem(piece, pieces) * tiles.chunk
            start, remaining = table.start[entry] + offset, table.length[entry] - offset
            pl.when(pieces == 1 or remaining > 0)(lambda: prepare_chunk(Chunk(start, remaining, tiles), head, *refs))

        triton.for_each_item(entries * pieces, prepare_piece, axis=1)

    return triton.launch(
        kernel,
        name=name,
        grid=(heads, min(len(table.start) * pieces, tokens // tiles.chunk + MAX_LANES)),
        outputs=outputs,
        warps=tiles.prepare_warps,
        interpret=interpret,
    )(table, *inputs)


class Step(NamedTuple):
    """One chunk, as a program of the walk sees it. S is the state as the chunk finds it."""

    chunk: Chunk
    head: jax.Array
    key_head: jax.Array
    columns: pl.Slice
    queries_times_state: Callable[[], jax.Array]  # Q S in float32 [size, columns]
    keys_times_state: Callable[[], jax.Array]  # K S


def walk(
    advance: Callable[..., tuple[jax.Array, jax.Array]],
    tiles: ScanTiles,
    table: ChunkTable,
    tokens: Tokens,
    prepared: Sequence[Any],
    pool: jax.Array,
    *,
    name: str,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool. A program takes some columns of one value head through one lane.

    `advance(step, token refs, *prepared refs, output ref)` writes a chunk's output. It returns a scalar `kept` and a
    float32 `update` [size, columns], and the state becomes kept * S + K^T update.
    """
    _, heads, key_size, value_size = pool.shape
    if key_size > _TILED_KEY_SIZE:
        tiles = tiles._replace(columns=triton.MIN_DOT_SIZE, stages=1)
    tiles = tiles._replace(columns=math.gcd(tiles.columns, value_size), key_block=min(tiles.key_block, key_size))
    out, pool = triton.launch(
        partial(_walk, advance=advance, tiles=tiles, interpret=interpret),
        name=name,
        grid=(value_size // tiles.columns, heads, len(table.lane_bounds) - 1),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.v, pool)],
        aliases={0: 1},
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(pool, table, tokens, prepared)
    return out, pool


def _walk(
    _aliased_pool: Ref,
    table: Ref,
    tokens: Ref,
    prepared: Sequence[Ref],
    out_ref: Ref,
    pool_ref: Ref,
    *,
    advance: Callable[..., tuple[jax.Array, jax.Array]],
    tiles: ScanTiles,
    interpret: bool,
) -> None:
    """One lane, value head and block of state columns. The state is a list of float32 [key block, columns].

    Columns of a state never mix, so a program reads back only what it wrote itself and waits for no other.

    Slots are read and written between segments, so that the loop over a segment's chunks has no barrier, branch or
    look-up in the table. Triton fetches ahead only in such a loop.
    """
    own, head, lane = pl.ds(pl.program_id(0) * tiles.columns, tiles.columns), pl.program_id(1), pl.program_id(2)
    (_, key_heads, key_size), dtype = tokens.k.shape, tokens.k.dtype
    key_head = lax.div(head, tokens.v.shape[1] // key_heads)
    blocks = [pl.ds(first, tiles.key_block) for first in range(0, key_size, tiles.key_block)]
    lane_end = table.lane_bounds[lane + 1]

    def walk_chunk(chunk: Chunk, state: list[jax.Array]) -> list[jax.Array]:
        def read(ref: Ref) -> Iterator[jax.Array]:
            return (chunk.read(ref, key_head, block) for block in blocks)

        def times_state(rows: Iterable[jax.Array]) -> jax.Array:
            first, *rest = (dot(left, part.astype(dtype)) for left, part in zip(rows, state, strict=True))
            return sum(rest, first)

        # Fetched ahead, keys wait in shared memory, where one copy serves both uses. In registers they would spill.
        keys = list(read(tokens.k)) if tiles.stages > 1 else None
        recalls = lambda: times_state(read(tokens.q)), lambda: times_state(keys or read(tokens.k))
        kept, update = advance(Step(chunk, head, key_head, own, *recalls), tokens, *prepared, out_ref)
        return [
            kept * part + fine_dot(left, update, dtype, transpose_a=True)
            for left, part in zip(keys or read(tokens.k), state, strict=True)
        ]

    def walk_segment(carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        first, state = carry
        last = _last_entry(table, first, lane_end)
        start, stop = table.start[first], table.start[last] + table.length[last]
        load, store = table.load[first], table.store[last]
        state = lax.cond(load >= 0, lambda: [pool_ref[load, head, block, own] for block in blocks], lambda: state)

        def walk_next(index: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            position = start + index * tiles.chunk
            return walk_chunk(Chunk(position, stop - position, tiles), state)

        state = lax.fori_loop(0, triton.ceil_div(stop - start, tiles.chunk), walk_next, state)

        @pl.when(store >= 0)
        def _() -> None:
            # Other threads of this program may still be reading the slot, and may read it again for a later segment.
            triton.barrier(interpret=interpret)
            for block, part in zip(blocks, state, strict=True):
                pool_ref[store, head, block, own] = part
            triton.barrier(interpret=interpret)

        return last + 1, state

    zeros = [jnp.zeros((tiles.key_block, tiles.columns), jnp.float32) for _ in blocks]
    lax.while_loop(lambda carry: carry[0] < lane_end, walk_segment, (table.lane_bounds[lane], zeros))


def _last_entry(table: Ref, first: jax.Array, lane_end: jax.Array) -> jax.Array:
    """The entry that ends the segment of entry `first`, or the last within sight.

    Every segment ends with a store, and its entries before that are full and follow one another on the token axis.
    """
    entries = first + jnp.arange(_LOOKAHEAD)
    # Past the lane this reads 0, which does no harm: the lane's own last entry stores, and comes earlier.
    stores = triton.load(table.store, (entries,), entries < lane_end)
    return jnp.where(stores >= 0, entries, first + _LOOKAHEAD - 1).min()

"""The frame of a chunked scan in two Pallas kernels, which a rule fills with its arithmetic.

`prepare` builds what needs no state, for all chunks in parallel. `walk` carries the state through them. What passes
between the two is indexed by token, so its size does not depend on the number of chunks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import CHUNK, MAX_LANES, NO_SLOT, ChunkTable
from pallas_kernels.triton import Ref, dot, fine_dot

# Chosen for no spills on H100. Every key size is a multiple of the first.
_PREPARE_KEY_BLOCK = 32
_WALK_KEY_BLOCK = 64


class Tiling(NamedTuple):
    """The chunks that both kernels take, of at most `size` tokens, and the warps of a program."""

    table: ChunkTable
    size: int
    warps: int


def choose_tiling(table: ChunkTable, dtype: jax.typing.DTypeLike) -> Tiling:
    if dtype == jnp.float32:
        # Exact float32 products use no tensor cores and hold whole operand rows in registers: 64 tokens would spill.
        return Tiling(_halve_chunks(table), CHUNK // 2, warps=8)
    return Tiling(table, CHUNK, warps=4)


def _halve_chunks(table: ChunkTable) -> ChunkTable:
    """Cut every chunk after 32 tokens. The second half may be empty; it then only stores the state."""
    start, length, load, store, lane_bounds = map(jnp.asarray, table)
    first_length, no_slot = jnp.minimum(length, CHUNK // 2), jnp.full_like(load, NO_SLOT)
    halves = (start, start + first_length), (first_length, length - first_length), (load, no_slot), (no_slot, store)
    start, length, load, store = (jnp.stack(pair, axis=1).ravel() for pair in halves)
    return ChunkTable(start, length, load, store, 2 * lane_bounds)


class Chunk:
    """Inside a kernel, one chunk's rows of the arrays [T, ...]. The `size - length` rows after them read as zeros."""

    def __init__(self, table: Ref, index: jax.Array, size: int) -> None:
        self.start, self.length, self.size = table.start[index], table.length[index], size
        self._rows, self._live = pl.ds(self.start, size), jnp.arange(size) < self.length

    def read(self, ref: Ref, *index: Any) -> jax.Array:
        """`ref[rows, head]` or `ref[rows, head, columns]`."""
        return triton.load(ref, (self._rows, *index), self._mask(ref))

    def write(self, ref: Ref, *index: Any, value: jax.Array) -> None:
        triton.store(ref, (self._rows, *index), value, self._mask(ref))

    def _mask(self, ref: Ref) -> jax.Array:
        return self._live if len(ref.shape) == 2 else self._live[:, None]

    def times_keys(self, ref: Ref, k_ref: Ref, key_head: jax.Array) -> jax.Array:
        """Q K^T or K K^T in float32 [size, size], from two arrays [T, Hk, Dk]."""

        def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
            columns = pl.ds(block * _PREPARE_KEY_BLOCK, _PREPARE_KEY_BLOCK)
            left, right = (self.read(x, key_head, columns) for x in (ref, k_ref))
            return total + dot(left, right, transpose_b=True)

        blocks = k_ref.shape[2] // _PREPARE_KEY_BLOCK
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
    tiling: Tiling,
    inputs: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    *,
    name: str,
    interpret: bool,
) -> Sequence[jax.Array]:
    """Fill float32 arrays of `shapes` [T, heads, ...] by `prepare_chunk(chunk, head, *input refs, *output refs)`."""
    tokens, heads = shapes[0][:2]

    def kernel(table: Ref, *refs: Ref) -> None:
        head, chunks = pl.program_id(0), table.lane_bounds[table.lane_bounds.shape[0] - 1]
        triton.for_each_item(chunks, lambda index: prepare_chunk(Chunk(table, index, tiling.size), head, *refs), axis=1)

    return triton.launch(
        kernel,
        name=name,
        grid=(heads, min(len(tiling.table.start), tokens // tiling.size + MAX_LANES)),
        outputs=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        warps=tiling.warps,
        interpret=interpret,
    )(tiling.table, *inputs)


class Step(NamedTuple):
    """One chunk, as a program of the walk sees it."""

    chunk: Chunk
    head: jax.Array
    key_head: jax.Array
    columns: pl.Slice
    times_state: Callable[[Ref], jax.Array]  # Q S or K S in float32 [size, columns], with S as the chunk finds it


def walk(
    advance: Callable[..., tuple[jax.Array, jax.Array]],
    tiling: Tiling,
    tokens: Tokens,
    prepared: Sequence[jax.Array],
    pool: jax.Array,
    *,
    columns: int,
    name: str,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool. A program takes `columns` of one value head through one lane.

    `advance(step, token refs, *prepared refs, output ref)` writes a chunk's output. It returns a scalar `kept` and a
    float32 `update` [size, columns], and the state becomes kept * S + K^T update.
    """
    _, heads, value_size = tokens.v.shape
    out, pool = triton.launch(
        partial(_walk, advance=advance, size=tiling.size, columns=columns, interpret=interpret),
        name=name,
        grid=(value_size // columns, heads, len(tiling.table.lane_bounds) - 1),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.v, pool)],
        aliases={0: 1},
        warps=tiling.warps,
        interpret=interpret,
    )(pool, tiling.table, tokens, prepared)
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
    size: int,
    columns: int,
    interpret: bool,
) -> None:
    """One lane, value head and block of state columns. The state is a list of float32 [up to 64, columns].

    Columns of a state never mix, so a program reads back only what it wrote itself and waits for no other.
    """
    own, head, lane = pl.ds(pl.program_id(0) * columns, columns), pl.program_id(1), pl.program_id(2)
    (_, key_heads, key_size), dtype = tokens.k.shape, tokens.k.dtype
    key_head = lax.div(head, tokens.v.shape[1] // key_heads)
    key_block = min(_WALK_KEY_BLOCK, key_size)
    blocks = [pl.ds(first, key_block) for first in range(0, key_size, key_block)]

    def walk_chunk(index: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        chunk, load, store = Chunk(table, index, size), table.load[index], table.store[index]
        state = lax.cond(load >= 0, lambda: [pool_ref[load, head, block, own] for block in blocks], lambda: state)

        def times_state(ref: Ref) -> jax.Array:
            parts = zip(blocks, state, strict=True)
            first, *rest = (dot(chunk.read(ref, key_head, block), part.astype(dtype)) for block, part in parts)
            return sum(rest, first)

        kept, update = advance(Step(chunk, head, key_head, own, times_state), tokens, *prepared, out_ref)
        new_state = [
            kept * part + fine_dot(chunk.read(tokens.k, key_head, block), update, dtype, transpose_a=True)
            for block, part in zip(blocks, state, strict=True)
        ]

        @pl.when(store >= 0)
        def _() -> None:
            # Other threads of this program may still be reading the slot, and may read it again in a later chunk.
            triton.barrier(interpret=interpret)
            for block, part in zip(blocks, new_state, strict=True):
                pool_ref[store, head, block, own] = part
            triton.barrier(interpret=interpret)

        return new_state

    zeros = [jnp.zeros((key_block, columns), jnp.float32) for _ in blocks]
    lax.fori_loop(table.lane_bounds[lane], table.lane_bounds[lane + 1], walk_chunk, zeros)

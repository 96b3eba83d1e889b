"""The chunked gated delta rule in two Pallas kernels, arranged as in FlashQLA.

For one chunk and head, with state S, G[i, j] the product of the gates of tokens j < t <= i (0 for j > i), `before[i]`
the product of the gates up to token i, and `after[j]` that of the gates after token j:

    solve  = G * inverse(I + strict_lower(beta * K K^T)) * beta^T       prepare: no state, so parallel over chunks
    scores = G * Q K^T
    U = solve (V - before * K S)                                        walk: chunk after chunk
    O = before * Q S + scores U
    S = before[last] * S + K^T (after * U)

What passes between the kernels is indexed by token, so its size does not depend on the number of chunks.
When keys repeat, the rows of U cancel one another, so the inverse and the products around U use `fine_dot`.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.gated_delta.table import CHUNK, MAX_LANES, NO_SLOT, ChunkTable
from pallas_kernels.triton import Ref, dot, fine_dot

# Chosen for no spills on H100. Every head size is a multiple of the first two.
_COLUMNS = 16  # of the state, in one program of the walk
_PREPARE_KEY_BLOCK = 32
_WALK_KEY_BLOCK = 64


def scan(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    table: ChunkTable,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """q, k [T, Hk, Dk]; v [T, Hv, Dv]; log_gate, beta [T, Hv]; pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool."""
    tokens, heads, value_size = v.shape
    size, warps = CHUNK, 4
    if v.dtype == jnp.float32:
        # Exact float32 products use no tensor cores and hold whole operand rows in registers: 64 tokens would spill.
        table, size, warps = _halve_chunks(table), CHUNK // 2, 8
    matrices = jax.ShapeDtypeStruct((tokens, heads, size), jnp.float32)
    decays = jax.ShapeDtypeStruct((tokens, heads), jnp.float32)
    prepared = triton.launch(
        _prepare,
        name="gated_delta_prepare",
        grid=(heads, min(len(table.start), tokens // size + MAX_LANES)),
        outputs=(matrices, matrices, decays, decays),
        warps=warps,
        interpret=interpret,
    )(table, q, k, log_gate, beta)
    out, pool = triton.launch(
        partial(_walk, interpret=interpret),
        name="gated_delta_walk",
        grid=(value_size // _COLUMNS, heads, len(table.lane_bounds) - 1),
        outputs=(jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
        aliases={0: 1},
        warps=warps,
        interpret=interpret,
    )(pool, table, q, k, v, *prepared)
    return out, pool


def _halve_chunks(table: ChunkTable) -> ChunkTable:
    """Cut every chunk after 32 tokens. The second half may be empty; it then only stores the state."""
    start, length, load, store, lane_bounds = map(jnp.asarray, table)
    first_length, no_slot = jnp.minimum(length, CHUNK // 2), jnp.full_like(load, NO_SLOT)
    halves = (start, start + first_length), (first_length, length - first_length), (load, no_slot), (no_slot, store)
    start, length, load, store = (jnp.stack(pair, axis=1).ravel() for pair in halves)
    return ChunkTable(start, length, load, store, 2 * lane_bounds)


def _prepare(
    table: Ref,
    q_ref: Ref,
    k_ref: Ref,
    log_gate_ref: Ref,
    beta_ref: Ref,
    solve_ref: Ref,
    scores_ref: Ref,
    before_ref: Ref,
    after_ref: Ref,
) -> None:
    """One value head of some chunks. Writes solve, scores [T, Hv, chunk size] and before, after [T, Hv]."""
    head, size = pl.program_id(0), solve_ref.shape[2]
    key_head = lax.div(head, beta_ref.shape[1] // k_ref.shape[1])

    def prepare_chunk(chunk: jax.Array) -> None:
        rows = pl.ds(table.start[chunk], size)
        live = jnp.arange(size) < table.length[chunk]
        i, j = jnp.arange(size)[:, None], jnp.arange(size)[None, :]

        def times_keys(ref: Ref) -> jax.Array:
            def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
                index = (rows, key_head, pl.ds(block * _PREPARE_KEY_BLOCK, _PREPARE_KEY_BLOCK))
                left, right = (triton.load(x, index, live[:, None]) for x in (ref, k_ref))
                return total + dot(left, right, transpose_b=True)

            blocks = k_ref.shape[2] // _PREPARE_KEY_BLOCK
            return lax.fori_loop(0, blocks, add_block, jnp.zeros((size, size), jnp.float32))

        beta = triton.load(beta_ref, (rows, head), live)
        overlaps = jnp.where(i > j, beta[:, None] * times_keys(k_ref), 0.0)
        inverse = _invert(overlaps, i, j, k_ref.dtype)

        # Each span of log gates is summed by itself: a difference of two running sums would lose a weak gate that
        # follows strong ones.
        log_gate = triton.load(log_gate_ref, (rows, head), live)
        spans = jnp.where(i > j, log_gate[:, None], 0.0)
        decay = jnp.where(i >= j, jnp.exp(jnp.cumsum(spans, axis=0)), 0.0)
        triton.store(before_ref, (rows, head), jnp.exp(jnp.cumsum(log_gate)), live)
        triton.store(after_ref, (rows, head), jnp.exp(spans.sum(axis=0)), live)
        triton.store(solve_ref, (rows, head), decay * inverse * beta[None, :], live[:, None])
        triton.store(scores_ref, (rows, head), decay * times_keys(q_ref), live[:, None])

    triton.for_each_item(table.lane_bounds[table.lane_bounds.shape[0] - 1], prepare_chunk, axis=1)


def _invert(a: jax.Array, i: jax.Array, j: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """inverse(I + a) for a strictly lower triangular float32 [n, n], with row and column numbers i and j.

    Each pass doubles the size of the inverted diagonal blocks. Every intermediate is then part of the true inverse
    and stays small, whereas the powers of `a` in a series grow past float32's precision when keys repeat.
    """
    product = partial(fine_dot, dtype=dtype)

    def merge(level: jax.Array, x: jax.Array) -> jax.Array:
        return x - product(product(x, jnp.where((i >> level) ^ (j >> level) == 1, a, 0.0)), x)

    pairs = jnp.where(i == j, 1.0, jnp.where(i ^ j == 1, -a, 0.0))
    return lax.fori_loop(1, len(a).bit_length() - 1, merge, pairs)


def _walk(
    _aliased_pool: Ref,
    table: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    solve_ref: Ref,
    scores_ref: Ref,
    before_ref: Ref,
    after_ref: Ref,
    out_ref: Ref,
    pool_ref: Ref,
    *,
    interpret: bool,
) -> None:
    """One lane, value head and block of state columns. The state is a list of float32 [up to 64, 16].

    Columns of a state never mix, so a program reads back only what it wrote itself and waits for no other.
    """
    own, head, lane = pl.ds(pl.program_id(0) * _COLUMNS, _COLUMNS), pl.program_id(1), pl.program_id(2)
    key_head = lax.div(head, v_ref.shape[1] // k_ref.shape[1])
    key_block = min(_WALK_KEY_BLOCK, k_ref.shape[2])
    blocks = [pl.ds(first, key_block) for first in range(0, k_ref.shape[2], key_block)]
    size, dtype = solve_ref.shape[2], v_ref.dtype

    def walk_chunk(chunk: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        start, length, load, store = (column[chunk] for column in table[:4])
        rows = pl.ds(start, size)
        live = jnp.arange(size) < length

        def read(ref: Ref, *index: object) -> jax.Array:
            return triton.load(ref, (rows, *index), live[:, None])

        def times_state(ref: Ref) -> jax.Array:
            first, *rest = (dot(read(ref, key_head, b), s.astype(dtype)) for b, s in zip(blocks, state, strict=True))
            return triton.load(before_ref, (rows, head), live)[:, None] * sum(rest, first)

        state = lax.cond(load >= 0, lambda: [pool_ref[load, head, block, own] for block in blocks], lambda: state)
        residual = read(v_ref, head, own).astype(jnp.float32) - times_state(k_ref)
        update = fine_dot(read(solve_ref, head), residual, dtype)
        out = times_state(q_ref) + fine_dot(read(scores_ref, head), update, dtype)
        triton.store(out_ref, (rows, head, own), out, live[:, None])

        kept = jnp.where(length > 0, before_ref[start + length - 1, head], 1.0)
        update = triton.load(after_ref, (rows, head), live)[:, None] * update
        new_state = [
            kept * part + fine_dot(read(k_ref, key_head, block), update, dtype, transpose_a=True)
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

    zeros = [jnp.zeros((key_block, _COLUMNS), jnp.float32) for _ in blocks]
    lax.fori_loop(table.lane_bounds[lane], table.lane_bounds[lane + 1], walk_chunk, zeros)

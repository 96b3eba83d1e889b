"""The chunked gated delta rule in two Pallas kernels, arranged as in FlashQLA.

For one chunk and head, with state S, G[i, j] the product of the gates of tokens j < t <= i (0 for j > i), `before[i]`
the product of the gates up to token i, and `after[j]` that of the gates after token j:

    solve  = G * inverse(I + strict_lower(beta * K K^T)) * beta^T       prepare: no state, so parallel over chunks
    scores = G * Q K^T
    U = solve (V - before * K S)                                        walk: chunk after chunk
    O = before * Q S + scores U
    S = before[last] * S + K^T (after * U)

When keys repeat, the rows of U cancel one another, so the inverse and the products around U use `fine_dot`.
`solve` and `scores` are handed over already split, or every program of the walk would split them again.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrent.pallas_scan import Chunk, Step, decays, prepare, walk
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.tiles import ScanTiles, choose
from pallas_kernels.triton import Ref, fine_dot, split, split_dot


def scan(
    tokens: Tokens, pool: jax.Array, table: ChunkTable, *, interpret: bool, tiles: ScanTiles | None = None
) -> tuple[jax.Array, jax.Array]:
    """q, k [T, Hk, Dk]; v [T, Hv, Dv]; log_gate, beta [T, Hv]; pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool."""
    q, k, v, log_gate, beta = tokens
    tiles = tiles or choose(ScanTiles, "gated_delta_scan", v.dtype)
    matrix = jax.ShapeDtypeStruct((*beta.shape, tiles.chunk), jnp.float32)
    parts, gates = jax.eval_shape(partial(split, dtype=v.dtype), matrix), jax.ShapeDtypeStruct(beta.shape, jnp.float32)
    inputs, outputs = (q, k, log_gate, beta), (gates, gates, parts, parts)
    prepared = prepare(_prepare, tiles, table, inputs, outputs, name="gated_delta_prepare", interpret=interpret)
    return walk(_advance, tiles, table, tokens, prepared, pool, name="gated_delta_walk", interpret=interpret)


def _prepare(
    chunk: Chunk,
    head: jax.Array,
    q_ref: Ref,
    k_ref: Ref,
    log_gate_ref: Ref,
    beta_ref: Ref,
    before_ref: Ref,
    after_ref: Ref,
    solve_refs: list[Ref],
    scores_refs: list[Ref],
) -> None:
    """One value head of a chunk. Writes before, after [T, Hv] and the parts of solve, scores [T, Hv, chunk size]."""
    key_head = lax.div(head, beta_ref.shape[1] // k_ref.shape[1])
    i, j = jnp.arange(chunk.size)[:, None], jnp.arange(chunk.size)[None, :]
    beta = chunk.read(beta_ref, head)
    overlaps = jnp.where(i > j, beta[:, None] * chunk.times_keys(k_ref, k_ref, key_head), 0.0)
    inverse = _invert(overlaps, i, j, k_ref.dtype)

    decay, before, after = decays(chunk.read(log_gate_ref, head))
    chunk.write(before_ref, head, value=before)
    chunk.write(after_ref, head, value=after)

    def write_parts(refs: list[Ref], matrix: jax.Array) -> None:
        for ref, part in zip(refs, split(matrix, k_ref.dtype), strict=True):
            chunk.write(ref, head, value=part)

    write_parts(solve_refs, decay * inverse * beta[None, :])
    write_parts(scores_refs, decay * chunk.times_keys(q_ref, k_ref, key_head))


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


def _advance(
    step: Step,
    tokens: Ref,
    before_ref: Ref,
    after_ref: Ref,
    solve_refs: list[Ref],
    scores_refs: list[Ref],
    out_ref: Ref,
) -> tuple[jax.Array, jax.Array]:
    """Writes O [chunk size, columns]. Returns before[last] and after * U."""
    chunk, head = step.chunk, step.head

    def times(refs: list[Ref], right: jax.Array) -> jax.Array:
        return split_dot([chunk.read(ref, head) for ref in refs], split(right, out_ref.dtype))

    before = chunk.read(before_ref, head)[:, None]
    values = chunk.read(tokens.v, head, step.columns).astype(jnp.float32)
    update = times(solve_refs, values - before * step.keys_times_state())
    chunk.write(out_ref, head, step.columns, value=before * step.queries_times_state() + times(scores_refs, update))
    return before_ref[chunk.start + chunk.length - 1, head], chunk.read(after_ref, head)[:, None] * update

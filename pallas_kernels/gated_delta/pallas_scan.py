"""The chunked gated delta rule in two Pallas kernels, arranged as in FlashQLA.

For one chunk and head, with state S, G[i, j] the product of the gates of tokens j < t <= i (0 for j > i), `before[i]`
the product of the gates up to token i, and `after[j]` that of the gates after token j:

    solve  = G * inverse(I + strict_lower(beta * K K^T)) * beta^T       prepare: no state, so parallel over chunks
    scores = G * Q K^T
    U = solve (V - before * K S)                                        walk: chunk after chunk
    O = before * Q S + scores U
    S = before[last] * S + K^T (after * U)

When keys repeat, the rows of U cancel one another, so the inverse and the products around U use `fine_dot`.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrent.pallas_scan import Chunk, Step, choose_tiling, decays, prepare, walk
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.triton import Ref, fine_dot

# Of the state, in one program of the walk. Chosen for no spills on H100.
_COLUMNS = 16


def scan(tokens: Tokens, pool: jax.Array, table: ChunkTable, *, interpret: bool) -> tuple[jax.Array, jax.Array]:
    """q, k [T, Hk, Dk]; v [T, Hv, Dv]; log_gate, beta [T, Hv]; pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool."""
    q, k, v, log_gate, beta = tokens
    tiling = choose_tiling(table, v.dtype)
    matrices = (*beta.shape, tiling.size)
    shapes = matrices, matrices, beta.shape, beta.shape
    prepared = prepare(
        _prepare, tiling, (q, k, log_gate, beta), shapes, name="gated_delta_prepare", interpret=interpret
    )
    return walk(
        _advance, tiling, tokens, prepared, pool, columns=_COLUMNS, name="gated_delta_walk", interpret=interpret
    )


def _prepare(
    chunk: Chunk,
    head: jax.Array,
    q_ref: Ref,
    k_ref: Ref,
    log_gate_ref: Ref,
    beta_ref: Ref,
    solve_ref: Ref,
    scores_ref: Ref,
    before_ref: Ref,
    after_ref: Ref,
) -> None:
    """One value head of a chunk. Writes solve, scores [T, Hv, chunk size] and before, after [T, Hv]."""
    key_head = lax.div(head, beta_ref.shape[1] // k_ref.shape[1])
    i, j = jnp.arange(chunk.size)[:, None], jnp.arange(chunk.size)[None, :]
    beta = chunk.read(beta_ref, head)
    overlaps = jnp.where(i > j, beta[:, None] * chunk.times_keys(k_ref, k_ref, key_head), 0.0)
    inverse = _invert(overlaps, i, j, k_ref.dtype)

    decay, before, after = decays(chunk.read(log_gate_ref, head))
    chunk.write(before_ref, head, value=before)
    chunk.write(after_ref, head, value=after)
    chunk.write(solve_ref, head, value=decay * inverse * beta[None, :])
    chunk.write(scores_ref, head, value=decay * chunk.times_keys(q_ref, k_ref, key_head))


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
    step: Step, tokens: Ref, solve_ref: Ref, scores_ref: Ref, before_ref: Ref, after_ref: Ref, out_ref: Ref
) -> tuple[jax.Array, jax.Array]:
    """Writes O [chunk size, 16]. Returns before[last] and after * U."""
    chunk, head, dtype = step.chunk, step.head, out_ref.dtype

    def recall(ref: Ref) -> jax.Array:
        return step.times_state(ref) * chunk.read(before_ref, head)[:, None]

    residual = chunk.read(tokens.v, head, step.columns).astype(jnp.float32) - recall(tokens.k)
    update = fine_dot(chunk.read(solve_ref, head), residual, dtype)
    out = recall(tokens.q) + fine_dot(chunk.read(scores_ref, head), update, dtype)
    chunk.write(out_ref, head, step.columns, value=out)
    kept = jnp.where(chunk.length > 0, before_ref[chunk.start + chunk.length - 1, head], 1.0)
    return kept, chunk.read(after_ref, head)[:, None] * update

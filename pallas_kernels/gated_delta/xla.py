"""The gated delta rule in plain JAX: loops whose trip counts follow the chunks and rows in use.

All arithmetic is float32, at a precision that keeps a GPU from rounding the operands to TF32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gated_delta.table import CHUNK, ChunkTable

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
# exp of this is already 0 in float32. Log gates are summed by a product with zeros and ones, so they must be finite.
_LOWEST_LOG_GATE = -200.0


def scan(
    q: jax.Array, k: jax.Array, v: jax.Array, log_gate: jax.Array, beta: jax.Array, pool: jax.Array, table: ChunkTable
) -> tuple[jax.Array, jax.Array]:
    """Walk every lane's chunks in one loop. Shapes as in `gated_delta.scan`."""
    tokens, slots = len(q), len(pool)
    operands = [x.astype(jnp.float32) for x in (q, k, v, log_gate, beta)]

    def step(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, pool, state = carry
        start, length, load, store = (_at(column, chunk) for column in table[:4])
        # Indices past the end read as zeros and are not written. A token of zeros leaves the state as it is.
        rows = jnp.where(np.arange(CHUNK) < length, start + np.arange(CHUNK), tokens)
        inputs = (x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False) for x in operands)
        state = jnp.where(load >= 0, _at(pool, load), state)
        result, state = _chunk(state, length, *(x.swapaxes(0, 1) for x in inputs))
        out = out.at[rows].set(result.swapaxes(0, 1), mode="drop", wrap_negative_indices=False)
        return out, pool.at[jnp.where(store >= 0, store, slots)].set(state, mode="drop"), state

    initial = (jnp.zeros(v.shape, jnp.float32), pool, jnp.zeros(pool.shape[1:], jnp.float32))
    out, pool, _ = lax.fori_loop(0, table.lane_bounds[-1], step, initial)
    return out.astype(v.dtype), pool


def _chunk(
    state: jax.Array, length: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_gate: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """state [Hv, Dk, Dv]; q, k [Hk, 64, Dk]; v [Hv, 64, Dv]; log_gate, beta [Hv, 64] -> output like v, new state."""
    q, k = (x.repeat(len(v) // len(x), axis=0) for x in (q, k))
    lower = np.tri(CHUNK, dtype=bool)
    # decay[h, i, j] covers tokens j < t <= i. Each span is summed by itself: a difference of two running sums would
    # lose a weak gate that follows strong ones.
    log_gate = jnp.maximum(log_gate, _LOWEST_LOG_GATE)
    up_to = jnp.where(lower, log_gate[:, None, :], 0)
    decay = jnp.where(lower, jnp.exp(_einsum("hit,tj->hij", up_to, np.tri(CHUNK, k=-1, dtype=np.float32))), 0)
    from_start = jnp.exp(up_to.sum(axis=2, keepdims=True))

    both = jnp.concatenate([q, k], axis=1)
    q_state, k_state = jnp.split(_einsum("hik,hkv->hiv", both, state), 2, axis=1)
    q_k, k_k = jnp.split(_einsum("hik,hjk->hij", both, k), 2, axis=1)
    beta = beta[:, :, None]
    update = _einsum("hij,hjv->hiv", _invert(beta * decay * k_k, length), beta * (v - from_start * k_state))
    out = from_start * q_state + _einsum("hij,hjv->hiv", decay * q_k, update)
    return out, from_start[:, -1:] * state + _einsum("hjk,hjv->hkv", decay[:, -1, :, None] * k, update)


def _invert(a: jax.Array, length: jax.Array) -> jax.Array:
    """inverse(I + strict_lower(a)) for a [H, 64, 64] that is zero from row `length` on.

    Each pass doubles the size of the inverted diagonal blocks. `triangular_solve` would call LAPACK on a CPU, whose
    own threads make the whole scan many times slower as soon as the cores are busy.
    """
    i, j = np.indices((CHUNK, CHUNK))
    # The level of an entry is the pass whose off-diagonal blocks hold it: the highest bit in which i and j differ.
    level = np.where(i > j, np.log2(np.maximum(i ^ j, 1)), -1).astype(np.int32)

    def merge(index: jax.Array, x: jax.Array) -> jax.Array:
        return x - _einsum("hij,hjk->hik", _einsum("hij,hjk->hik", x, jnp.where(level == index, a, 0)), x)

    pairs = np.eye(CHUNK, dtype=np.float32) - jnp.where(level == 0, a, 0)
    return lax.fori_loop(1, 32 - lax.clz(length - 1), merge, pairs)


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Take the live rows one at a time, so that a state stays in cache. Shapes as in `gated_delta.decode`."""
    group = v.shape[1] // k.shape[1]
    q_and_k = jnp.stack([q, k], axis=2).astype(jnp.float32)
    values = v.astype(jnp.float32)

    def step(row: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, pool = carry
        both = _at(q_and_k, row).repeat(group, axis=0)
        query, key = both[:, 0], both[:, 1]
        state = _at(pool, _at(read_slots, row)) * jnp.exp(_at(log_gate, row))[:, None, None]
        recalled = _einsum("hik,hkv->hiv", both, state)
        update = _at(beta, row)[:, None] * (_at(values, row) - recalled[:, 1])
        result = recalled[:, 0] + (query * key).sum(axis=1, keepdims=True) * update
        state = state + key[:, :, None] * update[:, None, :]
        return _put(out, row, result), _put(pool, _at(write_slots, row), state)

    out, pool = lax.fori_loop(0, jnp.sum(write_slots >= 0), step, (jnp.zeros_like(values), pool))
    return out.astype(v.dtype), pool


def _at(array: np.ndarray | jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)

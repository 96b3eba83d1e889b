"""A recurrence in plain JAX: loops whose trip counts follow the chunks and rows in use.

All arithmetic is float32, at a precision that keeps a GPU from rounding the operands to TF32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.rows import at, put

einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
# A chunk is taken in pieces: the work within one grows with its square, and on a CPU 32 tokens are the fastest.
PIECE = 32
# exp of this is already 0 in float32. Log gates are summed by a product with zeros and ones, so they must be finite.
_LOWEST_LOG_GATE = -200.0


def scan(rule: Rule, tokens: Tokens, pool: jax.Array, table: ChunkTable) -> tuple[jax.Array, jax.Array]:
    """Walk every lane's chunks in one loop. pool [slots, Hv, Dk, Dv] -> [T, Hv, Dv], pool.

    `rule.xla_chunk(state, length, chunk)` takes a state [Hv, Dk, Dv] through `Tokens` with axes [head, 32, ...], all
    float32 and zero from `length` on. It returns the output [Hv, 32, Dv] and the new state.
    """
    v, slots = tokens.v, len(pool)
    operands = [x.astype(jnp.float32) for x in tokens]

    def step(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, pool, state = carry
        start, length, load, store = (at(column, chunk) for column in table[:4])

        def take_piece(piece: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            out, state = carry
            offsets, remaining = piece * PIECE + np.arange(PIECE), length - piece * PIECE
            # Indices past the end read as zeros and are not written. A token of zeros leaves the state as it is.
            rows = jnp.where(offsets < length, start + offsets, len(v))
            inputs = (x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False) for x in operands)
            by_head = Tokens(*(x.swapaxes(0, 1) for x in inputs))
            result, state = rule.xla_chunk(state, jnp.minimum(remaining, PIECE), by_head)
            return out.at[rows].set(result.swapaxes(0, 1), mode="drop", wrap_negative_indices=False), state

        state = row_major(jnp.where(load >= 0, at(pool, load), state))
        out, state = lax.fori_loop(0, lax.div(length + (PIECE - 1), PIECE), take_piece, (out, state))
        return out, pool.at[jnp.where(store >= 0, store, slots)].set(state, mode="drop"), state

    initial = (jnp.zeros(v.shape, jnp.float32), pool, jnp.zeros(pool.shape[1:], jnp.float32))
    out, pool, _ = lax.fori_loop(0, table.lane_bounds[-1], step, initial)
    return out.astype(v.dtype), pool


def decays(log_gate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Products of a piece's gates, from log_gate [H, 32].

    The first [H, 32, 32] covers tokens j < t <= i at [h, i, j], and is 0 for j > i. The second [H, 32, 1] covers
    t <= i.
    """
    lower = np.tri(PIECE, dtype=bool)
    # Each span is summed by itself: a difference of two running sums would lose a weak gate that follows strong ones.
    up_to = jnp.where(lower, jnp.maximum(log_gate, _LOWEST_LOG_GATE)[:, None, :], 0)
    decay = jnp.where(lower, jnp.exp(einsum("hit,tj->hij", up_to, np.tri(PIECE, k=-1, dtype=np.float32))), 0)
    return decay, jnp.exp(up_to.sum(axis=2, keepdims=True))


def decode(
    rule: Rule, tokens: Tokens, pool: jax.Array, read_slots: jax.Array, write_slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Take the live rows one at a time, so that a state stays in cache. Slots are [R], for R tokens."""
    q, k, v, log_gate, beta = tokens
    group = v.shape[1] // k.shape[1]
    q_and_k = jnp.stack([q, k], axis=2).astype(jnp.float32)
    values = v.astype(jnp.float32)

    def step(row: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, pool = carry
        both = at(q_and_k, row).repeat(group, axis=0)
        query, key = both[:, 0], both[:, 1]
        # Two passes over a state, not more: the gate is applied to what is recalled and to what is written, and the
        # slice keeps its leading axis, or XLA would make it once for each of those.
        state = lax.dynamic_slice_in_dim(pool, at(read_slots, row), 1, allow_negative_indices=False)
        gate, weight, value = jnp.exp(at(log_gate, row))[:, None, None], at(beta, row)[:, None], at(values, row)
        if rule.corrects:
            recalled = gate * einsum("hik,hkv->hiv", both, state.reshape(pool.shape[1:]))
            update = weight * (value - recalled[:, 1])
            result = recalled[:, 0] + (query * key).sum(axis=1, keepdims=True) * update
            state = gate * state + key[:, :, None] * update[:, None, :]
        else:
            # The write would not wait for a product with the old state, and XLA would then copy the whole pool.
            state = row_major(gate * state + key[:, :, None] * (weight * value)[:, None, :])
            result = einsum("hik,hkv->hiv", both[:, :1], state[0])[:, 0]
        return put(out, row, result), put(pool, at(write_slots, row), state)

    out, pool = lax.fori_loop(0, jnp.sum(write_slots >= 0), step, (jnp.zeros_like(values), pool))
    return out.astype(v.dtype), pool


def row_major(x: jax.Array) -> jax.Array:
    """On a GPU, XLA would otherwise transpose a whole pool or ring to suit a product with one row of it."""
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))

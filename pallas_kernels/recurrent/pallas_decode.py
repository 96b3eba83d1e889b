"""One token of a recurrence in Pallas. Memory traffic sets the time, so it is plain float32 arithmetic."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.triton import Ref

# 32 float32 columns are one 128-byte line of each state row.
_MAX_COLUMNS = 32
# With heads and column blocks this fills a GPU several times over.
_MAX_ROW_PROGRAMS = 32


def decode(
    rule: Rule,
    tokens: Tokens,
    pool: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """pool [slots, Hv, Dk, Dv]; read_slots, write_slots [R], for R tokens -> [R, Hv, Dv], pool."""
    v = tokens.v
    live_rows = jnp.sum(write_slots >= 0, keepdims=True)
    out, pool = triton.launch(
        partial(_decode, corrects=rule.corrects, interpret=interpret),
        name=f"{rule.name}_decode",
        grid=grid(pool, len(v)),
        outputs=(jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
        aliases={0: 1},
        warps=warps(pool),
        interpret=interpret,
    )(pool, live_rows, read_slots, write_slots, tokens)
    return out, pool


def grid(pool: jax.Array, rows: int) -> tuple[int, int, int]:
    """A program for each block of state columns, value head and share of the rows."""
    _, heads, _, value_size = pool.shape
    return value_size // math.gcd(value_size, _MAX_COLUMNS), heads, min(rows, _MAX_ROW_PROGRAMS)


def own_columns(pool_ref: Ref) -> pl.Slice:
    """The state columns of this program of `grid`."""
    width = math.gcd(pool_ref.shape[3], _MAX_COLUMNS)
    return pl.ds(pl.program_id(0) * width, width)


def warps(pool: jax.Array) -> int:
    return 4 if pool.shape[2] <= 128 else 8


def _decode(
    _aliased_pool: Ref,
    live_rows_ref: Ref,
    read_slots_ref: Ref,
    write_slots_ref: Ref,
    tokens: Ref,
    out_ref: Ref,
    pool_ref: Ref,
    *,
    corrects: bool,
    interpret: bool,
) -> None:
    """One value head and block of state columns, [Dk, 16 or 32], of some rows."""
    q_ref, k_ref, v_ref, log_gate_ref, beta_ref = tokens
    own, head = own_columns(pool_ref), pl.program_id(1)
    key_head = lax.div(head, v_ref.shape[1] // k_ref.shape[1])

    def advance(row: jax.Array) -> None:
        q, k = (ref[row, key_head, :].astype(jnp.float32)[:, None] for ref in (q_ref, k_ref))
        state = pool_ref[read_slots_ref[row], head, :, own] * jnp.exp(log_gate_ref[row, head])
        beta, v = beta_ref[row, head], v_ref[row, head, own].astype(jnp.float32)
        update = beta * (v - (k * state).sum(axis=0) if corrects else v)
        state += k * update[None, :]
        out_ref[row, head, own] = (q * state).sum(axis=0).astype(out_ref.dtype)
        # The slot is usually the one just read, so every thread must have finished reading it.
        triton.barrier(interpret=interpret)
        pool_ref[write_slots_ref[row], head, :, own] = state

    triton.for_each_item(live_rows_ref[0], advance, axis=2)

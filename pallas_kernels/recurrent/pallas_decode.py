"""One token of a recurrence in Pallas. Memory traffic sets the time, so it is plain float32 arithmetic."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.tiles import DecodeTiles, choose
from pallas_kernels.triton import Ref

# Tiles are chosen at this key size. A larger one takes more warps, so that a thread holds no more of the state.
_TILED_KEY_SIZE = 128


def decode(
    rule: Rule,
    tokens: Tokens,
    pool: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
    *,
    interpret: bool,
    tiles: DecodeTiles | None = None,
) -> tuple[jax.Array, jax.Array]:
    """pool [slots, Hv, Dk, Dv]; read_slots, write_slots [R], for R tokens -> [R, Hv, Dv], pool."""
    v = tokens.v
    tiles = fit(tiles or choose(DecodeTiles, f"{rule.name}_decode", v.dtype), pool)
    live_rows = jnp.sum(write_slots >= 0, keepdims=True)
    out, pool = triton.launch(
        partial(_decode, corrects=rule.corrects, columns=tiles.columns, interpret=interpret),
        name=f"{rule.name}_decode",
        grid=grid(tiles, pool, len(v)),
        outputs=(jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
        aliases={0: 1},
        warps=tiles.warps,
        interpret=interpret,
    )(pool, live_rows, read_slots, write_slots, tokens)
    return out, pool


def fit(tiles: DecodeTiles, pool: jax.Array) -> DecodeTiles:
    _, _, key_size, value_size = pool.shape
    warps = tiles.warps * pl.cdiv(key_size, _TILED_KEY_SIZE)
    return tiles._replace(columns=math.gcd(value_size, tiles.columns), warps=warps)


def grid(tiles: DecodeTiles, pool: jax.Array, rows: int) -> tuple[int, int, int]:
    """A program for each block of state columns, value head and share of the rows."""
    _, heads, _, value_size = pool.shape
    return value_size // tiles.columns, heads, min(rows, tiles.row_programs)


def own_columns(columns: int) -> pl.Slice:
    """The state columns of this program of `grid`."""
    return pl.ds(pl.program_id(0) * columns, columns)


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
    columns: int,
    interpret: bool,
) -> None:
    """One value head and block of state columns, [Dk, columns], of some rows."""
    q_ref, k_ref, v_ref, log_gate_ref, beta_ref = tokens
    own, head = own_columns(columns), pl.program_id(1)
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

"""One token of the gated delta rule in Pallas. Memory traffic sets the time, so it is plain float32 arithmetic."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.triton import Ref

# 32 float32 columns are one 128-byte line of each state row.
_COLUMNS = 32
# With heads and column blocks this fills a GPU several times over.
_MAX_ROW_PROGRAMS = 32


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """q, k [R, Hk, Dk]; v [R, Hv, Dv]; log_gate, beta [R, Hv]; pool [slots, Hv, Dk, Dv] -> [R, Hv, Dv], pool."""
    rows, heads, value_size = v.shape
    live_rows = jnp.sum(write_slots >= 0, keepdims=True)
    out, pool = triton.launch(
        partial(_decode, interpret=interpret),
        name="gated_delta_decode",
        grid=(value_size // _COLUMNS, heads, min(rows, _MAX_ROW_PROGRAMS)),
        outputs=(jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
        aliases={0: 1},
        warps=4 if k.shape[2] <= 128 else 8,
        interpret=interpret,
    )(pool, live_rows, read_slots, write_slots, q, k, v, log_gate, beta)
    return out, pool


def _decode(
    _aliased_pool: Ref,
    live_rows_ref: Ref,
    read_slots_ref: Ref,
    write_slots_ref: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    log_gate_ref: Ref,
    beta_ref: Ref,
    out_ref: Ref,
    pool_ref: Ref,
    *,
    interpret: bool,
) -> None:
    """One value head and block of state columns, [Dk, 32], of some rows."""
    own, head = pl.ds(pl.program_id(0) * _COLUMNS, _COLUMNS), pl.program_id(1)
    key_head = lax.div(head, v_ref.shape[1] // k_ref.shape[1])

    def advance(row: jax.Array) -> None:
        q, k = (ref[row, key_head, :].astype(jnp.float32)[:, None] for ref in (q_ref, k_ref))
        state = pool_ref[read_slots_ref[row], head, :, own] * jnp.exp(log_gate_ref[row, head])
        update = beta_ref[row, head] * (v_ref[row, head, own].astype(jnp.float32) - (k * state).sum(axis=0))
        state += k * update[None, :]
        out_ref[row, head, own] = (q * state).sum(axis=0).astype(out_ref.dtype)
        # The slot is usually the one just read, so every thread must have finished reading it.
        triton.barrier(interpret=interpret)
        pool_ref[write_slots_ref[row], head, :, own] = state

    triton.for_each_item(live_rows_ref[0], advance, axis=2)

"""Check the arguments and choose a back end. Each rule's `api` modules state the contract."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import Backend, check_array, check_backend, check_head_size
from pallas_kernels.recurrent import pallas_decode, pallas_replay, xla, xla_replay
from pallas_kernels.recurrent.checks import check_columns, check_indices, check_operands, check_ring
from pallas_kernels.recurrent.ring import Ring
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.recurrent.table import ChunkTable


def scan(
    rule: Rule, tokens: Tokens, pool: jax.Array, table: ChunkTable, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    check_backend(backend)
    check_operands(rule, tokens, pool)
    if backend == "xla":
        return xla.scan(rule, tokens, pool, table)
    return rule.pallas_scan(tokens, pool, table, interpret=backend == "interpret")


def decode(
    rule: Rule, tokens: Tokens, pool: jax.Array, read_slots: jax.Array, write_slots: jax.Array, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    check_backend(backend)
    check_operands(rule, tokens, pool)
    check_indices(tokens.q.shape[:1], read_slots=read_slots, write_slots=write_slots)
    if backend == "xla":
        return xla.decode(rule, tokens, pool, read_slots, write_slots)
    return pallas_decode.decode(rule, tokens, pool, read_slots, write_slots, interpret=backend == "interpret")


def replay_decode(
    rule: Rule,
    tokens: Tokens,
    pool: jax.Array,
    ring: Ring,
    slots: jax.Array,
    rows: jax.Array,
    counts: jax.Array,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, Ring]:
    check_backend(backend)
    check_operands(rule, tokens, pool)
    check_ring(ring, pool)
    requests, key_heads, key_size = tokens.k.shape
    check_array("ring.keys", ring.keys, (len(ring.keys), key_heads, ring.length, key_size), tokens.k.dtype)
    check_indices((requests,), slots=slots, rows=rows, counts=counts)
    if backend == "xla":
        return xla_replay.decode(rule, tokens, pool, ring, slots, rows, counts)
    return pallas_replay.decode(rule, tokens, pool, ring, slots, rows, counts, interpret=backend == "interpret")


@partial(jax.jit, static_argnames="backend")
def flush(
    pool: jax.Array,
    ring: Ring,
    row: jax.Array,
    count: jax.Array,
    read_slot: jax.Array,
    write_slot: jax.Array,
    *,
    backend: Backend,
) -> jax.Array:
    """Write pool[read_slot], with the first `count` entries of ring row `row` applied, to pool[write_slot].

    The pool is [slots, Hv, Dk, Dv] float32 and the indices are int32 scalars, which the caller keeps in range. A count
    of 0 copies the state. After a flush to another slot the request goes on with its count; after a flush to its own
    slot, with 0. An entry means the same under every rule, so this takes none.
    """
    check_backend(backend)
    check_array("pool", pool, (None, None, None, None), jnp.float32)
    check_head_size("key head size", pool.shape[2])
    check_columns("value head size", pool.shape[3])
    check_ring(ring, pool)
    check_indices((), row=row, count=count, read_slot=read_slot, write_slot=write_slot)
    if backend == "xla":
        return xla_replay.flush(pool, ring, row, count, read_slot, write_slot)
    return pallas_replay.flush(pool, ring, row, count, read_slot, write_slot, interpret=backend == "interpret")

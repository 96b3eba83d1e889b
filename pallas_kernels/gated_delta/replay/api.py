"""The contract of ReplaySSM decode: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend, check_groups, check_head_size
from pallas_kernels.gated_delta.api import _check_operands
from pallas_kernels.gated_delta.replay import pallas, xla
from pallas_kernels.gated_delta.replay.ring import Ring, check_length


@partial(jax.jit, static_argnames="backend")
def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    ring: Ring,
    slots: jax.Array,
    rows: jax.Array,
    counts: jax.Array,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, Ring]:
    """Advance R independent requests by one token each, and write a state only when its ring is full.

    A request's true state is pool[slot] with the first `count` entries of its ring row applied. The token becomes
    entry `count`. If that fills the row, the true state goes to pool[slot] and the caller's next count is 0.

    Args:
        q, k, v, log_gate, beta, pool: as in `gated_delta.decode`.
        ring: from `empty_ring`. Like the pool, it is updated in place when the caller's jit donates it.
        slots, rows, counts: int32 [R]. Live requests come first; padding has slot -1, and any row and count. These
            are device values, so the caller must see to it that slots and rows are distinct and in range, and that
            0 <= count < ring.length.

    Returns:
        The output [R, Hv, Dv] in v's dtype, unspecified for padding, the pool and the ring.
    """
    check_backend(backend)
    _check_operands(q, k, v, log_gate, beta, pool)
    _check_ring(ring, pool)
    check_array("ring.keys", ring.keys, (len(ring.keys), k.shape[1], ring.length, k.shape[2]), k.dtype)
    for name, indices in {"slots": slots, "rows": rows, "counts": counts}.items():
        check_array(name, indices, q.shape[:1], jnp.int32)
    if backend == "xla":
        return xla.decode(q, k, v, log_gate, beta, pool, ring, slots, rows, counts)
    return pallas.decode(q, k, v, log_gate, beta, pool, ring, slots, rows, counts, interpret=backend == "interpret")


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
    slot, with 0.
    """
    check_backend(backend)
    check_array("pool", pool, (None, None, None, None), jnp.float32)
    check_head_size("key head size", pool.shape[2])
    check_head_size("value head size", pool.shape[3])
    _check_ring(ring, pool)
    for name, index in {"row": row, "count": count, "read_slot": read_slot, "write_slot": write_slot}.items():
        check_array(name, index, (), jnp.int32)
    if backend == "xla":
        return xla.flush(pool, ring, row, count, read_slot, write_slot)
    return pallas.flush(pool, ring, row, count, read_slot, write_slot, interpret=backend == "interpret")


def _check_ring(ring: Ring, pool: jax.Array) -> None:
    _, value_heads, key_size, value_size = pool.shape
    if not len(ring.log_gates):
        raise ValueError("The ring has no rows.")
    check_array("ring.log_gates", ring.log_gates, (None, value_heads, None), jnp.float32)
    rows, _, length = ring.log_gates.shape
    check_length(length)
    check_array("ring.updates", ring.updates, (rows, value_heads, length, value_size), jnp.float32)
    check_array("ring.keys", ring.keys, (rows, None, length, key_size), *ACTIVATION_DTYPES)
    check_groups("value heads", value_heads, "key heads", ring.keys.shape[1])

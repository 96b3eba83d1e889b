"""The contract of the gated delta rule: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend, check_groups, check_head_size
from pallas_kernels.gated_delta import pallas_decode, pallas_scan, xla
from pallas_kernels.gated_delta.table import ChunkTable


@partial(jax.jit, static_argnames="backend")
def scan(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    table: ChunkTable,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Run the segments of `table`, each from its read slot to its write slot.

    Args:
        q, k: [T, Hk, Dk], bfloat16 or float32; L2-normalised, and q scaled.
        v: [T, Hv, Dv], of the same dtype. Value head h uses key head h // (Hv // Hk).
        log_gate, beta: [T, Hv] float32, with log_gate <= 0.
        pool: [slots, Hv, Dk, Dv] float32; updated in place when the caller's jit donates it.
        table: from `build_chunk_table`, for these T and slots.

    Returns:
        The output [T, Hv, Dv] in v's dtype, unspecified in rows that no segment covers, and the pool.
    """
    check_backend(backend)
    _check_operands(q, k, v, log_gate, beta, pool)
    if backend == "xla":
        return xla.scan(q, k, v, log_gate, beta, pool, table)
    return pallas_scan.scan(q, k, v, log_gate, beta, pool, table, interpret=backend == "interpret")


@partial(jax.jit, static_argnames="backend")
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
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Advance R independent rows by one token each. Arrays are as in `scan`, with R for T.

    `read_slots` and `write_slots` are int32 [R]. Live rows come first; padding rows have write slot -1 and an
    unspecified output. Slots are device values here, so the caller must see to it that they are in range and that
    no row touches a slot which another row writes.
    """
    check_backend(backend)
    _check_operands(q, k, v, log_gate, beta, pool)
    check_array("read_slots", read_slots, q.shape[:1], jnp.int32)
    check_array("write_slots", write_slots, q.shape[:1], jnp.int32)
    if backend == "xla":
        return xla.decode(q, k, v, log_gate, beta, pool, read_slots, write_slots)
    return pallas_decode.decode(
        q, k, v, log_gate, beta, pool, read_slots, write_slots, interpret=backend == "interpret"
    )


def _check_operands(
    q: jax.Array, k: jax.Array, v: jax.Array, log_gate: jax.Array, beta: jax.Array, pool: jax.Array
) -> None:
    check_array("q", q, (None, None, None), *ACTIVATION_DTYPES)
    tokens, key_heads, key_size = q.shape
    check_array("k", k, q.shape, q.dtype)
    check_array("v", v, (tokens, None, None), q.dtype)
    _, value_heads, value_size = v.shape
    check_head_size("key head size", key_size)
    check_head_size("value head size", value_size)
    check_groups("value heads", value_heads, "key heads", key_heads)
    check_array("log_gate", log_gate, (tokens, value_heads), jnp.float32)
    check_array("beta", beta, (tokens, value_heads), jnp.float32)
    check_array("pool", pool, (None, value_heads, key_size, value_size), jnp.float32)

"""The contract of the gated delta rule."""

from functools import partial

import jax

from pallas_kernels.checks import Backend, check_groups, check_head_size
from pallas_kernels.gated_delta import pallas_scan, xla
from pallas_kernels.recurrent import dispatch
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.recurrent.table import ChunkTable


def _check_sizes(key_heads: int, value_heads: int, key_size: int, value_size: int) -> None:
    check_head_size("key head size", key_size)
    check_head_size("value head size", value_size)
    check_groups("value heads", value_heads, "key heads", key_heads)


# The rule as the shared code takes it.
RULE = Rule(
    name="gated_delta",
    corrects=True,
    operands=("q", "k", "v", "log_gate", "beta"),
    check_sizes=_check_sizes,
    xla_chunk=xla.chunk,
    pallas_scan=pallas_scan.scan,
)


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
    return dispatch.scan(RULE, Tokens(q, k, v, log_gate, beta), pool, table, backend)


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
    return dispatch.decode(RULE, Tokens(q, k, v, log_gate, beta), pool, read_slots, write_slots, backend)

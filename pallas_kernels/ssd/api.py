"""The contract of SSD. For each head and token, S = exp(log_gate) * S + b (dt * x)^T, and the output is c S.

Mamba2's log_gate is dt * A. The caller computes it, and adds D * x to the output.
"""

from functools import partial

import jax

from pallas_kernels.checks import Backend, check_columns, check_groups, check_head_size
from pallas_kernels.recurrent import dispatch
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.ssd import pallas_scan, xla


def _check_sizes(groups: int, heads: int, state_size: int, head_size: int) -> None:
    check_head_size("state size", state_size)
    check_columns("head size", head_size)
    check_groups("heads", heads, "groups", groups)


# The shared code takes SSD as the gated delta rule with q = c, k = b, v = x, beta = dt and no correction.
RULE = Rule(
    name="ssd",
    corrects=False,
    operands=("c", "b", "x", "log_gate", "dt"),
    check_sizes=_check_sizes,
    xla_chunk=xla.chunk,
    pallas_scan=pallas_scan.scan,
)


@partial(jax.jit, static_argnames="backend")
def scan(
    c: jax.Array,
    b: jax.Array,
    x: jax.Array,
    log_gate: jax.Array,
    dt: jax.Array,
    pool: jax.Array,
    table: ChunkTable,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Run the segments of `table`, each from its read slot to its write slot.

    Args:
        c, b: [T, groups, N], bfloat16 or float32, of any norm.
        x: [T, heads, P], of the same dtype. Head h uses group h // (heads // groups).
        log_gate, dt: [T, heads] float32, with log_gate <= 0.
        pool: [slots, heads, N, P] float32; updated in place when the caller's jit donates it.
        table: from `build_chunk_table`, for these T and slots.

    Returns:
        The output [T, heads, P] in x's dtype, unspecified in rows that no segment covers, and the pool.
    """
    return dispatch.scan(RULE, Tokens(c, b, x, log_gate, dt), pool, table, backend)


@partial(jax.jit, static_argnames="backend")
def decode(
    c: jax.Array,
    b: jax.Array,
    x: jax.Array,
    log_gate: jax.Array,
    dt: jax.Array,
    pool: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Advance R independent rows by one token each. Arrays are as in `scan`, with R for T.

    The slots are int32 [R], under the conditions of `gated_delta.decode`.
    """
    return dispatch.decode(RULE, Tokens(c, b, x, log_gate, dt), pool, read_slots, write_slots, backend)

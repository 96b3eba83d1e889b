"""The contract of ReplaySSM decode for SSD."""

from functools import partial

import jax

from pallas_kernels.checks import Backend
from pallas_kernels.recurrent import dispatch
from pallas_kernels.recurrent.ring import Ring
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.ssd.rule import RULE


@partial(jax.jit, static_argnames="backend")
def decode(
    c: jax.Array,
    b: jax.Array,
    x: jax.Array,
    log_gate: jax.Array,
    dt: jax.Array,
    pool: jax.Array,
    ring: Ring,
    slots: jax.Array,
    rows: jax.Array,
    counts: jax.Array,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, Ring]:
    """Advance R independent requests by one token each, and write a state only when its ring is full.

    Args:
        c, b, x, log_gate, dt, pool: as in `ssd.decode`.
        ring: `empty_ring(rows, length, groups, heads, N, P, b.dtype)`. Its keys are b, and its updates dt * x.
        slots, rows, counts: int32 [R], as in `gated_delta.replay.decode`.

    Returns:
        The output [R, heads, P] in x's dtype, unspecified for padding, the pool and the ring.
    """
    return dispatch.replay_decode(RULE, Tokens(c, b, x, log_gate, dt), pool, ring, slots, rows, counts, backend)

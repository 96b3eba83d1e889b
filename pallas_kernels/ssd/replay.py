"""ReplaySSM decode for SSD: keep the last steps in a ring, and write the state once per ring."""

from functools import partial

import jax

from pallas_kernels.checks import Backend
from pallas_kernels.recurrent.dispatch import flush, replay_decode
from pallas_kernels.recurrent.ring import MAX_LENGTH, Ring, empty_ring
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.ssd.api import RULE

__all__ = ["MAX_LENGTH", "Ring", "decode", "empty_ring", "flush"]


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
    return replay_decode(RULE, Tokens(c, b, x, log_gate, dt), pool, ring, slots, rows, counts, backend)

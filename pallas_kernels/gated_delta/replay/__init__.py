"""ReplaySSM decode for the gated delta rule: keep the last steps in a ring, and write the state once per ring."""

from functools import partial

import jax

from pallas_kernels.checks import Backend
from pallas_kernels.gated_delta.api import RULE
from pallas_kernels.recurrent.dispatch import flush, replay_decode
from pallas_kernels.recurrent.ring import MAX_LENGTH, Ring, empty_ring
from pallas_kernels.recurrent.rule import Tokens

__all__ = ["MAX_LENGTH", "Ring", "decode", "empty_ring", "flush"]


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
    return replay_decode(RULE, Tokens(q, k, v, log_gate, beta), pool, ring, slots, rows, counts, backend)

"""One chunk of SSD in plain JAX."""

import jax

from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.xla import decays, einsum, row_major


def chunk(state: jax.Array, _length: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """state [heads, N, P]; c, b [groups, 32, N]; x [heads, 32, P]; log_gate, dt [heads, 32] -> like x, new state."""
    c, b, x, log_gate, dt = tokens
    decay, from_start = decays(log_gate)
    update = dt[:, :, None] * x
    # C B^T is computed once for a group. The products with the state take this chunk's b and c repeated for each head:
    # by group, XLA transposes the state for them, and then copies the whole pool at every chunk.
    c, b, overlaps = (array.repeat(len(x) // len(b), axis=0) for array in (c, b, einsum("gin,gjn->gij", c, b)))
    out = from_start * einsum("hin,hnp->hip", c, row_major(state)) + einsum("hij,hjp->hip", decay * overlaps, update)
    return out, row_major(from_start[:, -1:] * state + einsum("hjn,hjp->hnp", b, decay[:, -1, :, None] * update))

"""One chunk of the gated delta rule in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.xla import PIECE, decays, einsum


def chunk(state: jax.Array, length: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """state [Hv, Dk, Dv]; q, k [Hk, 32, Dk]; v [Hv, 32, Dv]; log_gate, beta [Hv, 32] -> output like v, new state."""
    q, k, v, log_gate, beta = tokens
    q, k = (x.repeat(len(v) // len(x), axis=0) for x in (q, k))
    decay, from_start = decays(log_gate)

    both = jnp.concatenate([q, k], axis=1)
    q_state, k_state = jnp.split(einsum("hik,hkv->hiv", both, state), 2, axis=1)
    q_k, k_k = jnp.split(einsum("hik,hjk->hij", both, k), 2, axis=1)
    beta = beta[:, :, None]
    inverse, residual = _invert(beta * decay * k_k, length), beta * (v - from_start * k_state)
    # The updates, inverse @ residual, cancel one another when keys repeat, so the error of their sum would depend on
    # the order in which a matrix library adds them. With the inverse applied to the keys, few terms cancel.
    scores = einsum("hij,hjl->hil", decay * q_k, inverse)
    keys = einsum("hkj,hjl->hkl", k.swapaxes(1, 2), decay[:, -1, :, None] * inverse)
    out = from_start * q_state + einsum("hil,hlv->hiv", scores, residual)
    return out, from_start[:, -1:] * state + einsum("hkl,hlv->hkv", keys, residual)


def _invert(a: jax.Array, length: jax.Array) -> jax.Array:
    """inverse(I + strict_lower(a)) for a [H, 32, 32] that is zero from row `length` on.

    Each pass doubles the size of the inverted diagonal blocks. `triangular_solve` would call LAPACK on a CPU, whose
    own threads make the whole scan many times slower as soon as the cores are busy.
    """
    i, j = np.indices((PIECE, PIECE))
    # The level of an entry is the pass whose off-diagonal blocks hold it: the highest bit in which i and j differ.
    level = np.where(i > j, np.log2(np.maximum(i ^ j, 1)), -1).astype(np.int32)

    def merge(index: jax.Array, x: jax.Array) -> jax.Array:
        return x - einsum("hij,hjk->hik", einsum("hij,hjk->hik", x, jnp.where(level == index, a, 0)), x)

    pairs = np.eye(PIECE, dtype=np.float32) - jnp.where(level == 0, a, 0)
    return lax.fori_loop(1, 32 - lax.clz(length - 1), merge, pairs)

"""The gated delta rule token by token in float64: the definition that the fast versions are tested against."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.gated_delta.table import Segment


def scan(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_gate: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    trees: Sequence[Sequence[Segment]],
) -> tuple[np.ndarray, np.ndarray]:
    """Shapes as in `gated_delta.scan`. Returns a new pool, and NaN in the rows that no segment covers."""
    q, k, v, log_gate, beta, pool = (np.array(x, np.float64) for x in (q, k, v, log_gate, beta, pool))
    group = v.shape[1] // k.shape[1]
    q, k = q.repeat(group, axis=1), k.repeat(group, axis=1)
    out = np.full_like(v, np.nan)
    for tree in trees:
        for start, length, read_slot, write_slot in tree:
            state = pool[read_slot]
            for t in range(start, start + length):
                state = state * np.exp(log_gate[t])[:, None, None]
                update = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
                state = state + k[t][:, :, None] * update[:, None, :]
                out[t] = np.einsum("hk,hkv->hv", q[t], state)
            pool[write_slot] = state
    return out, pool


def decode(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_gate: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    read_slots: np.ndarray,
    write_slots: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Shapes as in `gated_delta.decode`. Returns a new pool, and NaN in the padding rows."""
    slots = enumerate(zip(read_slots, write_slots, strict=True))
    trees = [[Segment(row, 1, read, write)] for row, (read, write) in slots if write >= 0]
    return scan(q, k, v, log_gate, beta, pool, trees)

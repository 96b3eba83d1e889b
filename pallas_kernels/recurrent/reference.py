"""A recurrence token by token in float64. Each rule's `reference` module says whether it `corrects`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.recurrent.ring import Ring
from pallas_kernels.recurrent.table import Segment


def scan(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_gate: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    trees: Sequence[Sequence[Segment]],
    *,
    corrects: bool,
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
                update = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state) if corrects else v[t])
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
    *,
    corrects: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """A scan with a tree of one token for each live row. Shapes as in `gated_delta.decode`."""
    slots = enumerate(zip(read_slots, write_slots, strict=True))
    trees = [[Segment(row, 1, read, write)] for row, (read, write) in slots if write >= 0]
    return scan(q, k, v, log_gate, beta, pool, trees, corrects=corrects)


def true_state(base: ArrayLike, ring: Ring, row: int, count: int) -> np.ndarray:
    """The state `base` [Hv, Dk, Dv] with the first `count` entries of ring row `row` applied."""
    updates, keys, log_gates = (np.asarray(x)[row].astype(np.float64) for x in ring)
    keys = keys.repeat(len(updates) // len(keys), axis=0)
    state = np.array(base, np.float64)
    for entry in range(count):
        state = state * np.exp(log_gates[:, entry, None, None]) + keys[:, entry, :, None] * updates[:, entry, None, :]
    return state

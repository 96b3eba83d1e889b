"""What a ring means, entry by entry in float64. Decoding from that state is defined by `gated_delta.reference`."""

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.gated_delta.replay.ring import Ring


def true_state(base: ArrayLike, ring: Ring, row: int, count: int) -> np.ndarray:
    """The state `base` [Hv, Dk, Dv] with the first `count` entries of ring row `row` applied."""
    updates, keys, log_gates = (np.asarray(x)[row].astype(np.float64) for x in ring)
    keys = keys.repeat(len(updates) // len(keys), axis=0)
    state = np.array(base, np.float64)
    for entry in range(count):
        state = state * np.exp(log_gates[:, entry, None, None]) + keys[:, entry, :, None] * updates[:, entry, None, :]
    return state

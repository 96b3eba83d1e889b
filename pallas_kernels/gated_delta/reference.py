"""The gated delta rule token by token in float64: the definition that the fast versions are tested against."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.recurrent.reference import row_trees, walk
from pallas_kernels.recurrent.table import Segment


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
    return walk(lambda value, recalled: value - recalled, (q, k, v, log_gate, beta), pool, trees)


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
    return scan(q, k, v, log_gate, beta, pool, row_trees(read_slots, write_slots))

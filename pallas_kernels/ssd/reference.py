"""SSD token by token in float64: the definition that the fast versions are tested against."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.recurrent.reference import row_trees, walk
from pallas_kernels.recurrent.table import Segment


def scan(
    c: ArrayLike,
    b: ArrayLike,
    x: ArrayLike,
    log_gate: ArrayLike,
    dt: ArrayLike,
    pool: ArrayLike,
    trees: Sequence[Sequence[Segment]],
) -> tuple[np.ndarray, np.ndarray]:
    """Shapes as in `ssd.scan`. Returns a new pool, and NaN in the rows that no segment covers."""
    return walk(lambda value, _recalled: value, (c, b, x, log_gate, dt), pool, trees)


def decode(
    c: ArrayLike,
    b: ArrayLike,
    x: ArrayLike,
    log_gate: ArrayLike,
    dt: ArrayLike,
    pool: ArrayLike,
    read_slots: np.ndarray,
    write_slots: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Shapes as in `ssd.decode`. Returns a new pool, and NaN in the padding rows."""
    return scan(c, b, x, log_gate, dt, pool, row_trees(read_slots, write_slots))

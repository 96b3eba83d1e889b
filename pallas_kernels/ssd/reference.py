"""SSD token by token in float64: the definition that the fast versions are tested against."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.recurrent import reference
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
    return reference.scan(c, b, x, log_gate, dt, pool, trees, corrects=False)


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
    return reference.decode(c, b, x, log_gate, dt, pool, read_slots, write_slots, corrects=False)

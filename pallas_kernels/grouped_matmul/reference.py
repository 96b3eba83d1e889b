"""The grouped product row by row in float64: the definition that the fast versions are tested against."""

import numpy as np
from numpy.typing import ArrayLike


def matmul(x: ArrayLike, weights: ArrayLike, group_sizes: ArrayLike) -> np.ndarray:
    """Shapes as in `grouped_matmul.matmul`. Returns NaN in the padding rows."""
    x, weights = np.asarray(x, np.float64), np.asarray(weights, np.float64)
    out = np.full((len(x), weights.shape[1]), np.nan)
    for row, group in enumerate(np.repeat(np.arange(len(weights)), np.asarray(group_sizes))):
        out[row] = weights[group] @ x[row]
    return out

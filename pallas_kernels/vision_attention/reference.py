"""Vision attention in float64: the definition that the fast versions are tested against."""

import numpy as np
from numpy.typing import ArrayLike


def attend(q: ArrayLike, k: ArrayLike, v: ArrayLike, length: int) -> np.ndarray:
    """Shapes as in `vision_attention.attend`. Returns only the first `length` rows."""
    q, k, v = (np.asarray(x, np.float64)[:, :length] for x in (q, k, v))
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights @ v / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)

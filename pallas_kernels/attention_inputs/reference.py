"""The norm and the rotation in float64: the definition that the fast versions are tested against."""

import numpy as np
from numpy.typing import ArrayLike


def norm_and_rotate(
    x: ArrayLike,
    weight: ArrayLike | None,
    eps: float,
    angles: ArrayLike | None,
    norm_offset: float = 1.0,
    rotary_gain: float = 1.0,
) -> np.ndarray:
    """x [T, heads, D], with the others as in `attention_inputs.prepare`."""
    out = np.array(x, np.float64)
    if weight is not None:
        out *= (norm_offset + np.asarray(weight, np.float64)) / np.sqrt((out**2).mean(axis=2, keepdims=True) + eps)
    if angles is not None:
        turns = rotary_gain * np.exp(1j * np.asarray(angles, np.float64))[:, None]
        count = turns.shape[2]
        pairs = (out[:, :, :count] + 1j * out[:, :, count : 2 * count]) * turns
        out[:, :, :count], out[:, :, count : 2 * count] = pairs.real, pairs.imag
    return out

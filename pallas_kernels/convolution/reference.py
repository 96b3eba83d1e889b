"""The convolution token by token in float64: the definition that the fast versions are tested against."""

import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.convolution.layout import NORM_EPS, Parts


def convolve(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, window: ArrayLike, parts: Parts
) -> tuple[list[np.ndarray], np.ndarray]:
    """One sequence: x [T, C] after `window` [W, C]. Returns the parts, and the window after the last token."""
    x, taps, window = np.asarray(x, np.float64), np.asarray(weight, np.float64).T, np.asarray(window, np.float64)
    total = np.empty_like(x)
    for index, token in enumerate(x):
        seen = np.vstack([window, token])
        total[index], window = (seen * taps).sum(axis=0), seen[1:]
    if bias is not None:
        total += np.asarray(bias, np.float64)
    out = np.split(total / (1 + np.exp(-total)), parts.starts[1:], axis=1)
    for index, length in enumerate(parts.lengths):
        heads = out[index].reshape(len(x), -1, parts.head_size)
        out[index] = (length * heads / np.sqrt((heads**2).sum(axis=2, keepdims=True) + NORM_EPS)).reshape(len(x), -1)
    return out, window

"""The gates in float64: the definition that the fast versions are tested against. Shapes are as in `api`."""

import numpy as np
from numpy.typing import ArrayLike


def gated_delta(
    x: ArrayLike, a_weight: ArrayLike, b_weight: ArrayLike, a_log: ArrayLike, dt_bias: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    log_gate, _ = ssd(x, a_weight, a_log, dt_bias, (0.0, np.inf))
    return log_gate, 1 / (1 + np.exp(-np.asarray(x, np.float64) @ np.asarray(b_weight, np.float64).T))


def ssd(
    x: ArrayLike, weight: ArrayLike, a_log: ArrayLike, dt_bias: ArrayLike, limits: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    x, weight, a_log, dt_bias = (np.asarray(array, np.float64) for array in (x, weight, a_log, dt_bias))
    dt = np.clip(np.logaddexp(x @ weight.T + dt_bias, 0), *limits)
    return -np.exp(a_log) * dt, dt

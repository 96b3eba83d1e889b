"""What one comparison consists of, and when its two results agree."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.narrow_matmul import NarrowMatrix
from pallas_kernels.narrow_matmul.examples import random_like

TOLERANCE = MappingProxyType({"bfloat16": 2**-5, "float32": 2**-13})
"""For `error`. Rounding makes a fraction of this, and a misplaced or missing term makes many times more."""


class Case(NamedTuple):
    kernels: tuple[str, ...]
    """The names of the launches that it makes."""
    run: Callable[..., Any]
    """(*inputs, backend=...) -> a tree of arrays, without the parts that the kernel leaves unspecified."""
    inputs: tuple[Any, ...]
    """Trees of NumPy arrays. Making them with JAX would compile programs."""
    dtype: str | None = None
    """What it computes in, if that does not follow the model."""


class Draws:
    """The same random inputs at every start."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = jnp.dtype(dtype)
        self._rng = np.random.default_rng(0)

    def floats(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32) * np.float32(scale)

    def activations(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self.floats(*shape, scale=scale).astype(self.dtype)

    def between(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self._rng.uniform(low, high, shape).astype(np.float32)

    def indices(self, stop: int, *shape: int) -> np.ndarray:
        return self._rng.integers(stop, size=shape, dtype=np.int32)

    def narrow(self, shapes: NarrowMatrix) -> NarrowMatrix:
        return random_like(shapes, self._rng)


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest distance between two vectors along the last axis, relative to the expected one's length.

    So one wrong head of one token counts in full. A vector that is shorter than the typical one is measured against
    that, as its terms may have cancelled. NaN, and any difference between integers or infinities, gives infinity.
    """
    if np.array_equal(actual, expected):
        return 0.0
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.inf
    actual, expected = (np.atleast_1d(array).astype(np.float64) for array in (actual, expected))
    same_infinity = np.isinf(expected) & (actual == expected)
    actual[same_infinity] = expected[same_infinity] = 0
    if not (np.isfinite(actual).all() and np.isfinite(expected).all() and expected.any()):
        return np.inf
    lengths = np.linalg.norm(expected, axis=-1)
    typical = np.median(lengths[lengths > 0])
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / np.maximum(lengths, typical)))

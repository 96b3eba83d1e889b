"""Paged attention query by query in float64: the definition that the fast versions are tested against."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.paged_attention.table import QueryRun


def prefill(
    q: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    page_table: np.ndarray,
    runs: Sequence[QueryRun],
    *,
    scale: float | None = None,
) -> np.ndarray:
    """Shapes as in `paged_attention.prefill`. Returns NaN in the rows that no run covers."""
    q, keys, values = (_numbers(np.asarray(x)) for x in (q, keys, values))
    _, heads, size = q.shape
    scale = size**-0.5 if scale is None else scale
    out = np.full_like(q, np.nan)
    for start, length, row, position in runs:
        for offset in range(length):
            pages = page_table[row, : position + offset + 1]
            grouped = q[start + offset].reshape(keys.shape[1], -1, size)
            scores = scale * np.einsum("hgd,nhd->hgn", grouped, keys[pages])
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            weights /= weights.sum(axis=2, keepdims=True)
            out[start + offset] = np.einsum("hgn,nhd->hgd", weights, values[pages]).reshape(heads, size)
    return out


def decode(
    q: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    page_table: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    *,
    scale: float | None = None,
) -> np.ndarray:
    """Shapes as in `paged_attention.decode`. Returns NaN in the padding rows."""
    queries = enumerate(zip(rows, lengths, strict=True))
    runs = [QueryRun(index, 1, row, length - 1) for index, (row, length) in queries if length > 0]
    return prefill(q, keys, values, page_table, runs, scale=scale)


def _numbers(array: np.ndarray) -> np.ndarray:
    return (array.view(jnp.float8_e4m3fn) if array.dtype == np.uint8 else array).astype(np.float64)

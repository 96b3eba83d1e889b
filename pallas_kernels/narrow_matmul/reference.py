"""The narrow products in float64, with every code looked up in a table: what the fast versions are tested against."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.narrow_matmul.matrix import NarrowMatrix, Number


def matmul(x: ArrayLike, matrix: NarrowMatrix) -> np.ndarray:
    """Shapes as in `narrow_matmul.matmul`."""
    x = np.asarray(x, np.float64)
    return (x if matrix.order is None else x[:, np.asarray(matrix.order)]) @ entries(matrix).T


def grouped_matmul(x: ArrayLike, matrix: NarrowMatrix, group_sizes: ArrayLike) -> np.ndarray:
    """Shapes as in `narrow_matmul.grouped_matmul`. Returns NaN in the padding rows."""
    x, stack = np.asarray(x, np.float64), entries(matrix)
    out = np.full((len(x), stack.shape[1]), np.nan)
    for row, group in enumerate(np.repeat(np.arange(len(stack)), np.asarray(group_sizes))):
        out[row] = stack[group] @ (x[row] if matrix.order is None else x[row, np.asarray(matrix.order[group])])
    return out


def entries(matrix: NarrowMatrix) -> np.ndarray:
    """[..., O, I], in the order of the columns."""
    codes, scales = np.asarray(matrix.codes).view(np.uint8), np.asarray(matrix.scales)
    if matrix.codes_per_byte == 2:
        codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(matrix.shape)
    inputs = matrix.shape[-1]
    group_of_column = np.arange(inputs) // (matrix.group or inputs)
    numbers = _table(matrix.number)[codes]
    if matrix.zero_points is not None:
        numbers -= np.asarray(matrix.zero_points)[..., group_of_column]
    scales = _table("fp8")[scales] if scales.dtype == np.uint8 else scales.astype(np.float64)
    return numbers * scales[..., group_of_column] * (1 if matrix.row_scales is None else np.asarray(matrix.row_scales))


def _table(number: Number) -> np.ndarray:
    if number == "int4":
        return np.array([*range(8), *range(-8, 0)], np.float64)
    if number == "fp4":
        return np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    meaning = np.int8 if number == "int8" else ml_dtypes.float8_e4m3fn
    return np.arange(256, dtype=np.uint8).view(meaning).astype(np.float64)

"""Between wide and narrow matrices on the host, a band of rows at a time. Every machine gets the same codes."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.narrow_matmul import NarrowMatrix, Number
from pallas_kernels.narrow_matmul.matrix import paired

_BAND_ENTRIES = 1 << 18
_LARGEST = MappingProxyType({"int8": 127, "fp8": 448, "int4": 7, "fp4": 6})

type _Band = tuple[int | slice, ...]


def round_like(shapes: NarrowMatrix, wide: np.ndarray) -> NarrowMatrix:
    """Each entry goes to the nearest number, and each group's largest to the largest. Zero points are 0."""
    result = shapes.blank()
    inputs, groups = wide.shape[-1], result.scales.shape[-1]

    def round_band(band: _Band) -> None:
        rows, own = wide[band].astype(np.float32), result.map_rows(lambda array: array[band])
        scales = np.maximum.reduceat(np.abs(rows), np.arange(groups) * (shapes.group or 0), axis=1)
        scales /= _LARGEST[shapes.number]
        if own.row_scales is not None:
            own.row_scales[...] = scales.max(axis=1, keepdims=True) / _LARGEST["fp8"]
            scales /= _nonzero(own.row_scales)
        own.scales[...] = _codes(scales, "fp8") if own.scales.dtype == np.uint8 else scales
        factors = _nonzero(own.factors())
        rows /= factors.repeat(shapes.group, 1)[:, :inputs] if shapes.group else factors
        own.codes[...] = _codes(rows, shapes.number)

    _for_bands(wide.shape, round_band)
    return result


def widen(matrix: NarrowMatrix, dtype: DTypeLike) -> np.ndarray:
    wide = np.empty(matrix.shape, dtype)

    def widen_band(band: _Band) -> None:
        order = None if matrix.order is None else matrix.order[band[:-1]]
        wide[band] = replace(matrix.map_rows(lambda array: array[band]), order=order).widen()

    _for_bands(matrix.shape, widen_band)
    return wide


def _for_bands(shape: tuple[int, ...], function: Callable[[_Band], None]) -> None:
    *stack, outputs, inputs = shape
    rows = math.ceil(_BAND_ENTRIES / inputs)
    bands = [(*index, slice(row, row + rows)) for index in np.ndindex(*stack) for row in range(0, outputs, rows)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(function, bands))


def _codes(numbers: np.ndarray, number: Number) -> Any:
    """A scale that was itself rounded can put a number past the largest."""
    numbers = numbers.clip(-_LARGEST[number], _LARGEST[number])
    if number == "fp8":
        return numbers.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    with np.errstate(invalid="ignore"):  # a NaN lives on in its scale
        if number == "int8":
            return np.rint(numbers).astype(np.int8)
        codes = numbers.astype(ml_dtypes.float4_e2m1fn) if number == "fp4" else np.rint(numbers).astype(np.int8)
    return paired(codes.view(np.uint8))


def _nonzero(scales: np.ndarray) -> np.ndarray:
    return np.where(scales == 0, 1, scales)

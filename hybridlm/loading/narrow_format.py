"""A narrow matrix's format without its shape, and the putting together of matrices that share one."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import ml_dtypes
import numpy as np

from pallas_kernels.narrow_matmul import NarrowMatrix, Number


class NarrowFormat(NamedTuple):
    number: Number
    group: int | None
    scale_dtype: np.dtype
    zero_points: bool = False
    row_scales: bool = False
    order: bool = False

    @classmethod
    def of(cls, matrix: NarrowMatrix) -> Self:
        optional = (array is not None for array in (matrix.zero_points, matrix.row_scales, matrix.order))
        return cls(matrix.number, matrix.group, np.dtype(matrix.scales.dtype), *optional)

    def describe(self, shape: tuple[int, ...]) -> NarrowMatrix:
        optional = {"zero_points": self.zero_points, "row_scales": self.row_scales, "order": self.order}
        return NarrowMatrix.describe(shape, self.number, self.group, self.scale_dtype, **optional)

    def allocate(self, shape: tuple[int, ...]) -> NarrowMatrix:
        """To be filled by `copy_into`. Zero points are 0 and inputs in order, for the parts that have neither."""
        return self.describe(shape).blank()


def common_format(formats: Sequence[NarrowFormat | None]) -> NarrowFormat | None:
    """One that holds them all exactly, if there is one. None stands for a wide matrix."""
    distinct = {form for form in formats if form}
    if None in formats or len({(form.number, form.group, form.row_scales) for form in distinct}) != 1:
        return None
    first, *_ = distinct
    return first._replace(
        scale_dtype=first.scale_dtype if len({form.scale_dtype for form in distinct}) == 1 else np.dtype(np.float32),
        zero_points=any(form.zero_points for form in distinct),
        order=any(form.order for form in distinct),
    )


def copy_into(whole: NarrowMatrix, place: int | slice, part: NarrowMatrix) -> None:
    """`place` is a matrix of the stack, or a run of every matrix's rows."""
    if part.order is not None:
        whole.order[place if isinstance(place, int) else ...] = part.order
    index = place if isinstance(place, int) else (..., place, slice(None))
    for name in ("codes", "scales", "zero_points", "row_scales"):
        if (array := getattr(part, name)) is not None:
            getattr(whole, name)[index] = array


def order_key(order: np.ndarray | None) -> str | None:
    """Matrices can be joined only if they take their inputs in one order. This tells without holding the orders."""
    return None if order is None else hashlib.sha256(np.ascontiguousarray(order).data).hexdigest()


def random_matrix(shapes: NarrowMatrix, generator: np.random.Generator) -> NarrowMatrix:
    """Of unit gain, and never wide. The codes are random bits, but for those that keep them finite and centred."""
    kept, always = {"int8": (0xFF, 0x01), "int4": (0xFF, 0x11), "fp8": (0x9F, 0x40), "fp4": (0xFF, 0)}[shapes.number]
    form, size = NarrowFormat.of(shapes), shapes.codes.size

    def as_codes(bits: np.ndarray) -> np.ndarray:
        bits &= np.uint8(kept)
        bits |= np.uint8(always)
        return bits.view(shapes.codes.dtype)

    every_code = replace(shapes, codes=as_codes(np.arange(256, dtype=np.uint8)))
    gain = (shapes.shape[-1] * np.mean(every_code.numbers() ** 2)) ** -0.5
    scales = generator.random(shapes.scales.shape, np.float32) * np.float32(0.5) + np.float32(0.75)
    matrix = form.allocate(shapes.shape)
    if form.row_scales:
        matrix.row_scales[...] = gain
    else:
        scales *= np.float32(gain)
    matrix.scales[...] = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8) if form.scale_dtype == "u1" else scales
    if form.order:
        generator.permuted(matrix.order, axis=-1, out=matrix.order)
    bits = generator.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    return replace(matrix, codes=as_codes(bits).reshape(shapes.codes.shape))

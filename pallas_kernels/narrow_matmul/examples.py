"""Random narrow matrices, for checking one back end against another."""

from dataclasses import replace
from functools import partial
from types import MappingProxyType

import ml_dtypes
import numpy as np

from pallas_kernels.narrow_matmul.matrix import NarrowMatrix

_form = partial(partial, NarrowMatrix.describe)
FORMS = MappingProxyType(
    {
        "int8": _form(number="int8"),
        "fp8": _form(number="fp8"),
        "block-fp8": _form(number="fp8", group=128),
        "int4": _form(number="int4", group=128, scale_dtype=ml_dtypes.bfloat16),
        "asymmetric-int4": _form(number="int4", group=32, scale_dtype=np.float16, zero_points=True),
        "nvfp4": _form(number="fp4", group=16, scale_dtype=np.uint8, row_scales=True),
    }
)
"""The usual formats, each as a function from a matrix's shape to the shapes of its arrays."""


def random_like(shapes: NarrowMatrix, rng: np.random.Generator) -> NarrowMatrix:
    """NumPy arrays with every code but NaN's. Neighbouring scales and zero points differ, so a misplaced one shows."""
    codes = rng.integers(256, size=shapes.codes.shape, dtype=np.uint8)
    if shapes.number == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    scales = (0.25 + rng.random(shapes.scales.shape, np.float32)) / 8
    stored = ml_dtypes.float8_e4m3fn if shapes.scales.dtype == np.uint8 else shapes.scales.dtype
    matrix = replace(
        shapes, codes=codes.view(shapes.codes.dtype), scales=scales.astype(stored).view(shapes.scales.dtype)
    )
    if shapes.zero_points is not None:
        bound = 128 if shapes.number == "int8" else 8
        matrix = replace(matrix, zero_points=rng.integers(-bound, bound, shapes.zero_points.shape, np.int8))
    if shapes.row_scales is not None:
        matrix = replace(matrix, row_scales=0.5 + rng.random(shapes.row_scales.shape, np.float32))
    if shapes.order is not None:
        matrix = replace(matrix, order=rng.random(shapes.order.shape).argsort().astype(np.int32))
    return matrix

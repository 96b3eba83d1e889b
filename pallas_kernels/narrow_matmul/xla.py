"""The narrow products in plain JAX, shaped for a CPU. XLA writes out whatever it widens, so a CPU widens a band of
rows at a time, which stays in its cache. Other devices widen the whole matrix.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.few_rows import FEW_ROWS, weight_first
from pallas_kernels.grouped_matmul import xla as grouped
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
_BAND_ENTRIES = 1 << 18
"""For a few rows, which do little but read the band."""
_LARGE_BAND_ENTRIES = 1 << 22
_LARGEST_IN_TWO_BYTES = 127 * 256 + 127
"""Both bytes are signed."""

type _Product = Callable[[jax.Array], jax.Array]
"""[T, I] -> float32 [T, O]."""


def matmul(x: jax.Array, matrix: NarrowMatrix) -> jax.Array:
    """x [T, I]; matrix [O, I] -> float32 [T, O]."""
    return lax.platform_dependent(x, matrix, cpu=_on_cpu, default=lambda x, matrix: _widened(matrix, x.dtype)(x))


def grouped_matmul(x: jax.Array, matrix: NarrowMatrix, group_sizes: jax.Array) -> jax.Array:
    """x [R, I]; matrix [G, O, I]; group_sizes [G] -> [R, O]."""

    def on_cpu(band: NarrowMatrix) -> _Product:
        return partial(_in_integers, matrix=band) if _is_plain_int8(band) else _widened_on_cpu(band, x.dtype)

    cpu, default = (partial(grouped.matmul, product_with=each) for each in (on_cpu, partial(_widened, dtype=x.dtype)))
    return lax.platform_dependent(x, matrix, group_sizes, cpu=cpu, default=default)


def _on_cpu(x: jax.Array, matrix: NarrowMatrix) -> jax.Array:
    if _is_plain_int8(matrix):
        return _in_integers(x, matrix)
    outputs, inputs = matrix.shape
    bands = -(-outputs * inputs // (_BAND_ENTRIES if len(x) <= FEW_ROWS else _LARGE_BAND_ENTRIES))
    width = -(-outputs // bands)
    if width == outputs:
        return _widened_on_cpu(matrix, x.dtype)(x)

    def multiply_band(index: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(index * width, outputs - width)  # the last band moves back over finished rows
        band = matrix.map_rows(lambda rows: lax.dynamic_slice_in_dim(rows, first, width, allow_negative_indices=False))
        return lax.dynamic_update_slice_in_dim(out, _widened_on_cpu(band, x.dtype)(x), first, 1)

    return lax.fori_loop(0, -(-outputs // width), multiply_band, jnp.zeros((len(x), outputs), jnp.float32))


def _is_plain_int8(matrix: NarrowMatrix) -> bool:
    return matrix.number == "int8" and matrix.group is None and matrix.zero_points is None


def _in_integers(x: jax.Array, matrix: NarrowMatrix) -> jax.Array:
    """Each row of x is rounded to 16 bits, and its high and its low bytes are multiplied as two rows of int8.

    An entry is then off by at most 1/64,000 of its row's largest. With 8 bits, a model's few huge activations would
    swamp the others, and even two rows of int8 take a CPU less time than one of float32.
    """
    x = x.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True) / _LARGEST_IN_TWO_BYTES, np.finfo(np.float32).tiny)
    # Adding this leaves the nearest integer in a float32's low bits, which is faster than rounding and converting.
    whole = lax.bitcast_convert_type(x * (1 / unit) + 1.5 * 2**23, jnp.int32)
    is_high = np.arange(2, dtype=np.int32)[:, None, None]
    both = ((whole + 128 * is_high) >> (8 * is_high)).astype(jnp.int8).reshape(2 * len(x), -1)
    low, high = jnp.split(jnp.einsum("ti,oi->to", both, matrix.codes, preferred_element_type=jnp.int32), 2)
    unit += (x * 0).sum(axis=1, keepdims=True)  # integers have no NaN, and a maximum may drop it
    return (high.astype(jnp.float32) * 256 + low.astype(jnp.float32)) * unit * matrix.factors().T


def _widened(matrix: NarrowMatrix, dtype: DTypeLike) -> _Product:
    wide = matrix.widen().astype(dtype)
    return lambda x: _einsum("ti,oi->to", x, wide)


def _widened_on_cpu(matrix: NarrowMatrix, dtype: DTypeLike) -> _Product:
    """Rounded to `dtype` as everywhere, but multiplied in float32, which is a CPU's fastest."""
    parts = [part.widen().astype(dtype).astype(jnp.float32) for part in _by_place_in_byte(matrix)]

    def times(x: jax.Array, wide: jax.Array) -> jax.Array:
        return _einsum("ti,oi->to", x, wide) if len(x) > FEW_ROWS else weight_first(_einsum, x, wide)

    def product(x: jax.Array) -> jax.Array:
        first, *others = (times(x[:, at :: len(parts)].astype(jnp.float32), wide) for at, wide in enumerate(parts))
        return sum(others, first)

    return product


def _by_place_in_byte(matrix: NarrowMatrix) -> list[NarrowMatrix]:
    """For 4 bits, the even and the odd columns apart, because interleaving them costs more than the product."""
    if matrix.codes_per_byte == 1 or (matrix.group or 0) % 2:
        return [matrix]
    scales, group = matrix.factors() * matrix.unit, matrix.group and matrix.group // 2
    zero_points = None if matrix.zero_points is None else matrix.zero_points.astype(jnp.float32) / matrix.unit
    return [NarrowMatrix(codes, scales, zero_points, number="int8", group=group) for codes in matrix.halves()]

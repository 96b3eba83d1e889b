"""A model's parameters, and the one type that knows how a matrix lies in memory."""

import math
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.typing import DTypeLike

from hybridlm.parallel.group import DeviceGroup, gather
from hybridlm.parallel.split import REPLICATED, Section, Split
from pallas_kernels import Backend, grouped_matmul
from pallas_kernels.few_rows import FEW_ROWS, weight_first
from pallas_kernels.narrow_matmul import NarrowMatrix

type Features = int | tuple[Section, ...]
"""The length of an axis that every device holds whole, or the sections of one that they divide."""


class Weight(struct.PyTreeNode):
    """A matrix [outputs, inputs], or a stack of them with one for each expert. In a program, it is one device's part.

    Only this class reads `values`. Another format or layout is a subclass, which may add arrays such as scales. It
    takes this one's place in a `Parameter` that has only shapes so far.
    """

    values: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the plain form."""
        return self.values.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """Of the plain form, and so of the rows that it multiplies."""
        return self.values.dtype

    def encode(self, plain: Any) -> Self:
        """The whole matrix `plain`, a NumPy or a JAX array, in this format."""
        return self.replace(values=plain)

    def plain(self) -> Any:
        """The inverse of `encode`, for the fingerprint and for the gates' kernels, whose matrices have few rows."""
        return self.values

    def splits(self, plain: Split) -> Self:
        """With a split in place of each array, given that of the plain form."""
        return self.replace(values=plain)

    def rows(self, indices: jax.Array) -> jax.Array:
        """An index outside the matrix gives zeros."""
        return self.values.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def matmul(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        """x: [T, inputs]. Returns [T, outputs]."""
        # Left alone, a GPU would round float32 to TF32.
        precision = jax.lax.Precision.HIGHEST if self.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=out_dtype)

        def rows_first(x: jax.Array, weight: jax.Array) -> jax.Array:
            return product("ti,oi->to", x, weight)

        x = x.astype(self.dtype)
        # One row has a path of its own, which is fast in float32 and so slow in bfloat16 that two rows beat it.
        if len(x) > FEW_ROWS or (len(x) == 1 and self.dtype == jnp.float32):
            return rows_first(x, self.values)
        return jax.lax.platform_dependent(x, self.values, cpu=partial(weight_first, product), default=rows_first)

    def grouped_matmul(self, x: jax.Array, group_sizes: jax.Array, backend: Backend) -> jax.Array:
        """For a stack. The rows of `x` are sorted by matrix, and `group_sizes` says how many each one takes."""
        return grouped_matmul.matmul(x.astype(self.dtype), self.values, group_sizes, backend=backend)


class Parameter(nnx.Param[Any]):
    """Holds an array or a `Weight`, whose attributes it passes on, as any NNX variable does.

    Its own `whole_shape` and `split` describe the plain form, which fingerprints and converted weights keep. If it
    `joins` the matrices of several layers, they keep each one's outputs apart, under that layer's name.
    """

    @property
    def splits(self) -> Any:
        """The value, with a split in place of each array."""
        value = self.get_value()
        return value.splits(self.split) if isinstance(value, Weight) else self.split

    def fill(self, whole: np.ndarray | jax.Array | NarrowMatrix, group: DeviceGroup) -> None:
        """Replace the shapes by arrays on the devices."""
        shapes = self.get_value()
        arrays: Any = whole
        if isinstance(shapes, Weight):
            arrays = shapes.encode(whole if isinstance(whole, NarrowMatrix) else whole.reshape(shapes.shape))
        self.set_value(jax.tree.map(group.place, arrays, self.splits, jax.tree.map(lambda array: array.dtype, shapes)))

    def whole(self) -> np.ndarray:
        """The inverse of `fill`."""
        arrays = jax.tree.map(gather, self.get_value(), self.splits)
        return np.asarray(arrays.plain() if isinstance(arrays, Weight) else arrays).reshape(self.whole_shape)


def parameter(*axes: Features, dtype: DTypeLike = jnp.float32) -> Parameter:
    """Only a shape so far. At most one axis is divided."""
    shape, split = [], REPLICATED
    for index, axis in enumerate(axes):
        if not isinstance(axis, int):
            split = Split(index, axis)
        shape.append(axis if isinstance(axis, int) else split.length)
    return Parameter(jax.ShapeDtypeStruct(tuple(shape), dtype), split=split, whole_shape=tuple(shape), joins=())


def matrix(*axes: Features, dtype: DTypeLike, input_axes: int = 1) -> Parameter:
    """A parameter that holds a `Weight`, in which the last `input_axes` axes are one."""
    param = parameter(*axes, dtype=dtype)
    shape = *param.shape[:-input_axes], math.prod(param.shape[-input_axes:])
    param.set_value(Weight(jax.ShapeDtypeStruct(shape, dtype)))
    return param

"""A weight that stays in 8 or 4 bits."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from hybridlm.layers.rounding import round_like, widen
from hybridlm.layers.weight import Parameter, Weight
from hybridlm.parallel.group import joined
from hybridlm.parallel.split import REPLICATED, Section, Split
from pallas_kernels import Backend, narrow_matmul
from pallas_kernels.narrow_matmul import NarrowMatrix


class NarrowWeight(Weight):
    values: NarrowMatrix
    wide_dtype: np.dtype = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    inputs_divided: bool = struct.field(pytree_node=False)

    @property
    def dtype(self) -> np.dtype:
        return self.wide_dtype

    def encode(self, plain: Any) -> Self:
        """Rounds, unless `plain` is a `NarrowMatrix` already."""
        matrix = plain if isinstance(plain, NarrowMatrix) else round_like(self.values, np.asarray(plain))
        if matrix.group and self.values.group and matrix.group != self.values.group:
            matrix = matrix.regrouped(self.values.group)
        return self.replace(values=matrix)

    def plain(self) -> Any:
        if isinstance(self.values.codes, np.ndarray):
            return widen(self.values, self.dtype)
        return self.values.widen().astype(self.dtype)

    def splits(self, plain: Split) -> Self:
        matrix = self.values
        if not self.inputs_divided:
            return self.replace(values=replace(matrix.map_rows(lambda _: plain), order=_if(matrix.order, REPLICATED)))

        def by_input(inputs: int | None, axis: int = plain.axis) -> Split:
            """For an array with an entry for so many inputs. `narrow` has seen to it that no entry spans devices."""
            return Split(axis, (Section("features", -(-plain.length // inputs)),)) if inputs else REPLICATED

        splits = replace(
            matrix,
            codes=by_input(matrix.codes_per_byte),
            scales=by_input(matrix.group),
            zero_points=_if(matrix.zero_points, by_input(matrix.group)),
            row_scales=_if(matrix.row_scales, REPLICATED),
            order=_if(matrix.order, by_input(1, plain.axis - 1)),
        )
        return self.replace(values=splits)

    def rows(self, indices: jax.Array) -> jax.Array:
        taken = self.values.map_rows(lambda array: Weight(array).rows(indices))
        return taken.widen().astype(self.dtype)

    def matmul(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        return narrow_matmul.matmul(self._operand(x), self.values, out_dtype=out_dtype, backend=self.backend)

    def grouped_matmul(self, x: jax.Array, group_sizes: jax.Array, backend: Backend) -> jax.Array:
        return narrow_matmul.grouped_matmul(self._operand(x), self.values, group_sizes, backend=backend)

    def _operand(self, x: jax.Array) -> jax.Array:
        """A device holds whole groups, and with an order their inputs lie on all devices."""
        x = x.astype(self.dtype)
        return joined(x) if self.inputs_divided and self.values.order is not None else x


def narrow(param: Parameter, shapes: NarrowMatrix, devices: int, backend: Backend) -> None:
    """Give a format to a parameter that has only shapes. `fill` then takes a whole `NarrowMatrix`, or rounds to one."""
    weight, split = param.get_value(), param.split
    assert shapes.shape == weight.shape
    inputs_divided = bool(split.sections) and split.axis == len(shapes.shape) - 1
    if inputs_divided and devices > 1:
        share = split.part_length(devices)
        if share % shapes.codes_per_byte:
            raise ValueError(
                f"tensor_parallel_size={devices} gives each device {share} of a matrix's {split.length} inputs, "
                "and weights of 4 bits need an even number."
            )
        if shapes.group:
            shapes = jax.eval_shape(partial(NarrowMatrix.regrouped, group=math.gcd(shapes.group, share)), shapes)
    param.set_value(NarrowWeight(shapes, jnp.dtype(weight.dtype), backend, inputs_divided))


def _if(array: Any, split: Split) -> Split | None:
    return None if array is None else split

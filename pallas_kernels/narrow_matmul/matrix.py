"""The one form that every narrow format has in memory, and what its codes mean."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import e4m3

type Number = Literal["int8", "fp8", "int4", "fp4"]
"""Two's complement integers, E4M3 and E2M1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NarrowMatrix:
    """A matrix [O, I], or a stack of them. An entry is (number(code) - zero point) * scale * row scale.

    Every row has its own scales, even where a file shares them between rows. Cutting, joining and splitting rows is
    then the same for all arrays. These are NumPy or JAX arrays, or only shapes.
    """

    codes: Any
    """[..., O, I], int8 for int8 and else uint8. For 4 bits [..., O, I / 2], the even input in the low half."""
    scales: Any
    """[..., O, groups], in float32, bfloat16 or float16, or as uint8 that holds E4M3."""
    zero_points: Any = None
    """int8 [..., O, groups]."""
    row_scales: Any = None
    """float32 [..., O, 1]."""
    order: Any = None
    """int32 [..., I], the input that each column multiplies, for a format whose groups are not runs of inputs."""
    number: Number = field(kw_only=True, metadata={"static": True})
    group: int | None = field(default=None, kw_only=True, metadata={"static": True})
    """The columns that share a scale, or None for a whole row. The last group may be cut short."""

    @classmethod
    def describe(
        cls,
        shape: tuple[int, ...],
        number: Number,
        group: int | None = None,
        scale_dtype: DTypeLike = np.float32,
        *,
        zero_points: bool = False,
        row_scales: bool = False,
        order: bool = False,
    ) -> Self:
        """Only shapes, for a matrix of `shape`."""
        *rows, inputs = shape
        per_byte, groups = _codes_per_byte(number), -(-inputs // (group or inputs))
        if inputs % per_byte:
            raise ValueError(f"A matrix of {number} needs an even number of inputs, and this one has {inputs}.")
        return cls(
            jax.ShapeDtypeStruct((*rows, inputs // per_byte), np.int8 if number == "int8" else np.uint8),
            jax.ShapeDtypeStruct((*rows, groups), scale_dtype),
            jax.ShapeDtypeStruct((*rows, groups), np.int8) if zero_points else None,
            jax.ShapeDtypeStruct((*rows, 1), np.float32) if row_scales else None,
            jax.ShapeDtypeStruct((*rows[:-1], inputs), np.int32) if order else None,
            number=number,
            group=group,
        )

    @property
    def codes_per_byte(self) -> int:
        return _codes_per_byte(self.number)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the wide matrix."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.codes_per_byte)

    def blank(self) -> Self:
        """NumPy arrays of these shapes, to be filled. Zero points are 0, and the inputs are in order."""
        matrix = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), self)
        if matrix.order is not None:
            matrix.order[...] = np.arange(self.shape[-1])
        return matrix

    def map_rows(self, function: Callable[..., Any], *others: Self) -> Self:
        """Apply `function` to each array that has the axes [..., O], together with that array of the `others`."""
        without_order = (replace(matrix, order=None) for matrix in (self, *others))
        return replace(jax.tree.map(function, *without_order), order=self.order)

    def regrouped(self, group: int) -> Self:
        """The same matrix in smaller groups. `group` must divide the present one."""
        assert self.group is not None and self.group % group == 0
        times, groups = self.group // group, -(-self.shape[-1] // group)
        by_group = jax.tree.map(lambda array: array.repeat(times, -1)[..., :groups], (self.scales, self.zero_points))
        return replace(self, scales=by_group[0], zero_points=by_group[1], group=group)

    def numbers(self) -> Any:
        """What the codes stand for, float32 [..., O, I], in the order of the columns."""
        xp, codes = self.codes.__array_namespace__(), self.codes
        if self.number == "int8":
            return codes.astype(xp.float32)
        if self.number == "fp8":
            return _e4m3(codes)
        return xp.stack(self.halves(), axis=-1).reshape(self.shape).astype(xp.float32) * self.unit

    @property
    def unit(self) -> float:
        """Every number of 4 bits is a whole multiple of this."""
        return 0.5 if self.number == "fp4" else 1.0

    def halves(self) -> list[Any]:
        """For 4 bits: the numbers of the even and of the odd columns, in units, as int8 [..., O, I / 2]."""
        xp, codes = self.codes.__array_namespace__(), self.codes.astype(np.int8)
        halves = [codes << 4 >> 4, codes >> 4]
        if self.number == "int4":
            return halves
        sizes = [half & 7 for half in halves]  # for 0, 1, 2, 3, 4, 6, 8 and 12 units
        units = [xp.where(size < 2, size, (2 + (size & 1)) << (size >> 1) >> 1) for size in sizes]
        return [xp.where(half < 0, -count, count) for half, count in zip(halves, units, strict=True)]

    def factors(self) -> Any:
        """Each group's whole scale, float32 [..., O, groups]."""
        scales = _e4m3(self.scales) if self.scales.dtype == np.uint8 else self.scales.astype(np.float32)
        return scales if self.row_scales is None else scales * self.row_scales

    def widen(self) -> Any:
        """float32 [..., O, I], in the order of the inputs."""
        xp, numbers = self.codes.__array_namespace__(), self.numbers()

        def by_column(by_group: Any) -> Any:
            return by_group.repeat(self.group, -1)[..., : self.shape[-1]] if self.group else by_group

        if self.zero_points is not None:
            numbers = numbers - by_column(self.zero_points.astype(xp.float32))
        wide = numbers * by_column(self.factors())
        return wide if self.order is None else xp.take_along_axis(wide, xp.argsort(self.order)[..., None, :], -1)


def paired(halves: np.ndarray) -> np.ndarray:
    """uint8 [..., I], each with a code in its low 4 bits -> the codes of a matrix, [..., I / 2]."""
    return (halves[..., 0::2] & 15) | (halves[..., 1::2] << 4)


def _codes_per_byte(number: Number) -> int:
    return 2 if number in ("int4", "fp4") else 1


def _e4m3(codes: Any) -> Any:
    if isinstance(codes, np.ndarray):
        return np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32).take(codes)
    return e4m3.widen(codes)

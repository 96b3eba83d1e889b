"""The layers that treat every token alike. Weights keep the layouts of transformers' checkpoints."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.parallel.split import REPLICATED, Section, Split

_FEW_ROWS = 96
"""A CPU product repacks its right operand, which for few rows costs as much as the arithmetic. The weight then goes on
the left. One row has a path of its own, which is fast in float32 and so slow in bfloat16 that two rows beat it."""

type Features = int | tuple[Section, ...]
"""The length of an axis that every device holds whole, or the sections of one that they divide."""


def parameter(*axes: Features, dtype: DTypeLike = jnp.float32) -> nnx.Param[Any]:
    """Only a shape so far. At most one axis is divided."""
    shape, split = [], REPLICATED
    for index, axis in enumerate(axes):
        if not isinstance(axis, int):
            split = Split(index, axis)
        shape.append(axis if isinstance(axis, int) else split.length)
    return nnx.Param(jax.ShapeDtypeStruct(tuple(shape), dtype), split=split)


def project(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    # Left alone, a GPU would round float32 to TF32.
    precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    product = partial(jnp.einsum, precision=precision, preferred_element_type=out_dtype)

    def rows_first(x: jax.Array, weight: jax.Array) -> jax.Array:
        return product("ti,oi->to", x, weight)

    def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
        # The barrier keeps XLA from swapping the operands back.
        rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
        return jax.lax.optimization_barrier(product("oi,ti->ot", weight, rows)).T[: len(x)]

    x = x.astype(weight.dtype)
    if len(x) > _FEW_ROWS or (len(x) == 1 and weight.dtype == jnp.float32):
        return rows_first(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=weight_first, default=rows_first)


class Linear(nnx.Module):
    """If the input features are divided, each device returns one term of the result."""

    def __init__(self, in_features: Features, out_features: Features, dtype: DTypeLike) -> None:
        self.weight = parameter(out_features, in_features, dtype=dtype)

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        return project(x, self.weight[...], out_dtype)


class Affine(nnx.Module):
    """Returns float32."""

    def __init__(self, in_features: int, out_features: int, dtype: DTypeLike) -> None:
        self.weight = parameter(out_features, in_features, dtype=dtype)
        self.bias = parameter(out_features)

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self.weight[...], jnp.float32) + self.bias[...]


class LayerNorm(nnx.Module):
    """Takes and returns float32."""

    def __init__(self, features: int, eps: float) -> None:
        self.weight = parameter(features)
        self.bias = parameter(features)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        x -= x.mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight[...] + self.bias[...]


class RMSNorm(nnx.Module):
    """Scales by `offset + weight`, and returns float32."""

    def __init__(self, features: int, eps: float, offset: float = 1.0) -> None:
        self.weight = parameter(features)
        self.eps = eps
        self.offset = offset

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * (self.offset + self.weight[...])

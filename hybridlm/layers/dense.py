"""The layers that treat every token alike. Weights keep the names and layouts of transformers' checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def parameter(*shape: int, dtype: DTypeLike = jnp.float32) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


def project(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    # Left alone, a GPU would round float32 to TF32.
    precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum(
        "ti,oi->to", x.astype(weight.dtype), weight, precision=precision, preferred_element_type=out_dtype
    )


class Linear(nnx.Module):
    def __init__(self, in_features: int, out_features: int, dtype: DTypeLike) -> None:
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


class GatedMLP(nnx.Module):
    def __init__(self, hidden_size: int, width: int, dtype: DTypeLike) -> None:
        self.gate_proj = Linear(hidden_size, width, dtype)
        self.up_proj = Linear(hidden_size, width, dtype)
        self.down_proj = Linear(width, hidden_size, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x).astype(jnp.float32)) * self.up_proj(x))

"""The layers that treat every token alike: projections and norms."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.weight import Features, matrix, parameter
from hybridlm.parallel.split import Section
from pallas_kernels import Backend


class Linear(nnx.Module):
    """If the input features are divided, each device returns one term of the result."""

    def __init__(self, inputs: Features, outputs: Features, dtype: DTypeLike, stack: tuple[int, ...] = ()) -> None:
        self.weight = matrix(*stack, outputs, inputs, dtype=dtype)

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self.weight.matmul(x, out_dtype)


class JoinedLinear(Linear):
    """The projections `names`, each with these `outputs`, as one product. The loader lays their matrices end to end.

    A device holds its share of each, so its result too is the projections' results in that order.
    """

    def __init__(
        self, names: tuple[str, ...], inputs: int, outputs: Section, dtype: DTypeLike, stack: tuple[int, ...] = ()
    ) -> None:
        super().__init__(inputs, (outputs,) * len(names), dtype, stack)
        self.weight.set_metadata(joins=names)


def project_each(x: jax.Array, *layers: Linear, backend: Backend) -> list[jax.Array]:
    """Unless its `dot-merger` pass is off, as in the engine, XLA joins the products of one input into one on a GPU.

    A kernel takes whole arrays, so its part of that result would have to be copied out. The barriers give each product
    an input of its own, in the same memory.
    """
    x, results = x.astype(layers[0].weight.dtype), []
    for layer in layers:
        results.append(layer(x))
        if backend != "xla":
            x = jax.lax.optimization_barrier(x)
    return results


class Affine(nnx.Module):
    """Returns float32."""

    def __init__(self, in_features: int, out_features: int, dtype: DTypeLike) -> None:
        self.weight = matrix(out_features, in_features, dtype=dtype)
        self.bias = parameter(out_features)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.weight.matmul(x, jnp.float32) + self.bias[...]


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

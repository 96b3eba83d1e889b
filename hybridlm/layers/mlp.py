"""The feed-forward layer, alone or as a stack of experts."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.dense import Features, parameter, project
from hybridlm.parallel.split import Section


@dataclass(frozen=True)
class MLPConfig:
    width: int
    gated: bool = True
    """SiLU of a gate times the projection, or else the square of ReLU."""

    def build(self, hidden_size: int, dtype: DTypeLike) -> "MLP":
        return MLP(self, hidden_size, dtype)

    def floats_per_token(self, hidden_size: int, devices: int) -> int:
        return 2 * -(-self.width // devices)


class _Projection(nnx.Module):
    def __init__(self, *axes: Features, dtype: DTypeLike) -> None:
        self.weight = parameter(*axes, dtype=dtype)


class MLP(nnx.Module):
    """`stack` is the weights' leading axes. Each device returns one term of the result."""

    def __init__(self, config: MLPConfig, hidden_size: int, dtype: DTypeLike, stack: tuple[int, ...] = ()) -> None:
        width = (Section("features", config.width),)
        self.gate_proj = _Projection(*stack, width, hidden_size, dtype=dtype) if config.gated else None
        self.up_proj = _Projection(*stack, width, hidden_size, dtype=dtype)
        self.down_proj = _Projection(*stack, hidden_size, width, dtype=dtype)

    def __call__(self, x: jax.Array, context: StepContext) -> jax.Array:
        return self.through(project, x)

    def through(self, multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """With `multiply(x, weight)` for each projection."""
        up = multiply(x, self.up_proj.weight[...])
        if self.gate_proj is None:
            inner = jnp.square(jax.nn.relu(up.astype(jnp.float32)))
        else:
            inner = jax.nn.silu(multiply(x, self.gate_proj.weight[...]).astype(jnp.float32)) * up
        return multiply(inner, self.down_proj.weight[...])

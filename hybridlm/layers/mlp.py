"""The feed-forward layer, alone or as a stack of experts."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.dense import Linear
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


class MLP(nnx.Module):
    """`stack` is the weights' leading axes. Each device returns one term of the result."""

    def __init__(self, config: MLPConfig, hidden_size: int, dtype: DTypeLike, stack: tuple[int, ...] = ()) -> None:
        width = (Section("features", config.width),)
        self.gate_proj = Linear(hidden_size, width, dtype, stack) if config.gated else None
        self.up_proj = Linear(hidden_size, width, dtype, stack)
        self.down_proj = Linear(width, hidden_size, dtype, stack)

    def __call__(self, x: jax.Array, context: StepContext) -> jax.Array:
        return self.through(x)

    def through(self, x: jax.Array, multiply: Callable[[Linear, jax.Array], jax.Array] = Linear.__call__) -> jax.Array:
        """With `multiply` for each projection."""
        up = multiply(self.up_proj, x)
        if self.gate_proj is None:
            inner = jnp.square(jax.nn.relu(up.astype(jnp.float32)))
        else:
            inner = jax.nn.silu(multiply(self.gate_proj, x).astype(jnp.float32)) * up
        return multiply(self.down_proj, inner)

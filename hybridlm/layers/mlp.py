"""The feed-forward layer, alone or as a stack of experts."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.dense import JoinedLinear, Linear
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
        self.gated = config.gated
        width = Section("features", config.width)
        if config.gated:
            self.gate_up_proj = JoinedLinear(("gate_proj", "up_proj"), hidden_size, width, dtype, stack)
        else:
            self.up_proj = Linear(hidden_size, (width,), dtype, stack)
        self.down_proj = Linear((width,), hidden_size, dtype, stack)

    def __call__(self, x: jax.Array, context: StepContext) -> jax.Array:
        return self.through(x)

    def through(self, x: jax.Array, multiply: Callable[[Linear, jax.Array], jax.Array] = Linear.__call__) -> jax.Array:
        """With `multiply` for each projection."""
        if self.gated:
            gate, up = jnp.split(multiply(self.gate_up_proj, x), 2, axis=1)
            inner = jax.nn.silu(gate.astype(jnp.float32)) * up
        else:
            inner = jnp.square(jax.nn.relu(multiply(self.up_proj, x).astype(jnp.float32)))
        return multiply(self.down_proj, inner)

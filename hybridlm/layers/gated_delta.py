"""The Gated DeltaNet mixer."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.convolution import CausalConvolution
from hybridlm.layers.dense import Linear, RMSNorm, parameter
from pallas_kernels import gated_delta


class RecurrentPool(NamedTuple):
    states: jax.Array  # [slots, value heads, key size, value size], float32
    windows: jax.Array  # [slots, convolution width - 1, channels]


@dataclass(frozen=True)
class GatedDeltaConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def build(self, hidden_size: int, eps: float, dtype: DTypeLike) -> "GatedDeltaNet":
        return GatedDeltaNet(self, hidden_size, eps, dtype)

    def empty_pool(self, *, num_pages: int, num_slots: int, dtype: DTypeLike) -> RecurrentPool:
        return RecurrentPool(
            jnp.zeros((num_slots, self.value_heads, self.key_size, self.value_size), jnp.float32),
            jnp.zeros((num_slots, self.convolution_width - 1, self.channels), dtype),
        )


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: GatedDeltaConfig, hidden_size: int, eps: float, dtype: DTypeLike) -> None:
        self.config = config
        value_width = config.value_heads * config.value_size
        self.in_proj_qkv = Linear(hidden_size, config.channels, dtype)
        self.in_proj_z = Linear(hidden_size, value_width, dtype)
        self.in_proj_a = Linear(hidden_size, config.value_heads, dtype)
        self.in_proj_b = Linear(hidden_size, config.value_heads, dtype)
        self.conv1d = CausalConvolution(config.channels, config.convolution_width)
        self.A_log = parameter(config.value_heads)
        self.dt_bias = parameter(config.value_heads)
        self.norm = RMSNorm(config.value_size, eps, offset=0.0)
        self.out_proj = Linear(value_width, hidden_size, dtype)

    def __call__(self, x: jax.Array, pool: RecurrentPool, context: StepContext) -> tuple[jax.Array, RecurrentPool]:
        config, batch, tokens = self.config, context.batch, len(x)
        projected = self.in_proj_qkv(x)
        mixed, windows = self.conv1d(projected, pool.windows, batch.windows)
        key_width = config.key_heads * config.key_size
        q, k, v = jnp.split(jax.nn.silu(mixed), [key_width, 2 * key_width], axis=1)
        q = _unit_length(q.reshape(tokens, config.key_heads, -1)) * config.key_size**-0.5
        k = _unit_length(k.reshape(tokens, config.key_heads, -1))
        v = v.reshape(tokens, config.value_heads, -1)
        q, k, v = (part.astype(projected.dtype) for part in (q, k, v))
        log_gate = -jnp.exp(self.A_log[...]) * jax.nn.softplus(self.in_proj_a(x, jnp.float32) + self.dt_bias[...])
        beta = jax.nn.sigmoid(self.in_proj_b(x, jnp.float32))

        rows = context.num_decode_rows
        decoded, states = gated_delta.decode(
            q[:rows],
            k[:rows],
            v[:rows],
            log_gate[:rows],
            beta[:rows],
            pool.states,
            batch.decode.read_slots,
            batch.decode.write_slots,
            backend=context.backend,
        )
        scanned = None
        if batch.prefill is not None:
            scanned, states = gated_delta.scan(
                q, k, v, log_gate, beta, states, batch.prefill.chunks, backend=context.backend
            )
        out = self.norm(context.merge(decoded, scanned)).reshape(tokens, -1)
        return self.out_proj(out * jax.nn.silu(self.in_proj_z(x).astype(jnp.float32))), RecurrentPool(states, windows)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)

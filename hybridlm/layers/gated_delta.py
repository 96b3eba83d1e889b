"""The Gated DeltaNet mixer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.convolution import CausalConvolution
from hybridlm.layers.dense import Linear, RMSNorm, parameter
from hybridlm.layers.recurrent import RecurrentConfig, RecurrentPool, Rule
from hybridlm.parallel.collectives import num_devices
from hybridlm.parallel.split import Section
from pallas_kernels import gated_delta
from pallas_kernels.gated_delta import replay

_RULE = Rule(gated_delta.scan, gated_delta.decode, replay.decode)


@dataclass(frozen=True)
class GatedDeltaConfig(RecurrentConfig):
    @property
    def channels(self) -> tuple[Section, ...]:
        return self.keys, self.keys, self.values

    def build(self, hidden_size: int, eps: float, dtype: DTypeLike) -> "GatedDeltaNet":
        return GatedDeltaNet(self, hidden_size, eps, dtype)


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: GatedDeltaConfig, hidden_size: int, eps: float, dtype: DTypeLike) -> None:
        self.config = config
        heads, values = (config.heads,), (config.values,)
        self.in_proj_qkv = Linear(hidden_size, config.channels, dtype)
        self.in_proj_z = Linear(hidden_size, values, dtype)
        self.in_proj_a = Linear(hidden_size, heads, dtype)
        self.in_proj_b = Linear(hidden_size, heads, dtype)
        self.conv1d = CausalConvolution(config.channels, config.convolution_width)
        self.A_log = parameter(heads)
        self.dt_bias = parameter(heads)
        self.norm = RMSNorm(config.value_size, eps, offset=0.0)
        self.out_proj = Linear(values, hidden_size, dtype)

    def __call__(self, x: jax.Array, pool: RecurrentPool, context: StepContext) -> tuple[jax.Array, RecurrentPool]:
        config, tokens = self.config, len(x)
        projected = self.in_proj_qkv(x)
        mixed, windows = self.conv1d(projected, pool.windows, context.batch.windows)
        key_width = config.keys.part_length(num_devices())
        q, k, v = jnp.split(jax.nn.silu(mixed), [key_width, 2 * key_width], axis=1)
        q = _unit_length(q.reshape(tokens, -1, config.key_size)) * config.key_size**-0.5
        k = _unit_length(k.reshape(tokens, -1, config.key_size))
        v = v.reshape(tokens, -1, config.value_size)
        q, k, v = (part.astype(projected.dtype) for part in (q, k, v))
        log_gate = -jnp.exp(self.A_log[...]) * jax.nn.softplus(self.in_proj_a(x, jnp.float32) + self.dt_bias[...])
        beta = jax.nn.sigmoid(self.in_proj_b(x, jnp.float32))

        out, pool = _RULE.advance((q, k, v, log_gate, beta), pool._replace(windows=windows), context)
        out = self.norm(out).reshape(tokens, -1) * jax.nn.silu(self.in_proj_z(x).astype(jnp.float32))
        return self.out_proj(out), pool


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)

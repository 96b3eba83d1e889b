"""The Gated DeltaNet mixer."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import PoolSizes, StepContext, read_rows, write_rows
from hybridlm.layers.convolution import CausalConvolution
from hybridlm.layers.dense import Linear, RMSNorm, parameter
from pallas_kernels import Backend, gated_delta
from pallas_kernels.gated_delta import replay


class RecurrentPool(NamedTuple):
    states: jax.Array  # [slots, value heads, key size, value size], float32
    windows: jax.Array  # [slots, convolution width - 1, channels]
    ring: replay.Ring | None  # by row. A decoding row's state is its slot with its ring's live entries applied

    def settle(
        self, row: jax.Array, ring_count: jax.Array, read_slot: jax.Array, write_slot: jax.Array, backend: Backend
    ) -> Self:
        """Write a row's whole state to `write_slot`."""
        if self.ring is None:
            states = _copy_slot(self.states, read_slot, write_slot)
        else:
            states = replay.flush(self.states, self.ring, row, ring_count, read_slot, write_slot, backend=backend)
        return self._replace(states=states, windows=_copy_slot(self.windows, read_slot, write_slot))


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

    def empty_pool(self, sizes: PoolSizes, dtype: DTypeLike) -> RecurrentPool:
        heads = self.key_heads, self.value_heads, self.key_size, self.value_size
        return RecurrentPool(
            jnp.zeros((sizes.slots, *heads[1:]), jnp.float32),
            jnp.zeros((sizes.slots, self.convolution_width - 1, self.channels), dtype),
            replay.empty_ring(sizes.ring_rows, sizes.ring_length, *heads, dtype) if sizes.ring_length else None,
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

        decoded, states, ring = _decode((q, k, v, log_gate, beta), pool, context)
        scanned = None
        if batch.prefill is not None:
            scanned, states = gated_delta.scan(
                q, k, v, log_gate, beta, states, batch.prefill.chunks, backend=context.backend
            )
        out = self.norm(context.merge(decoded, scanned)).reshape(tokens, -1)
        out *= jax.nn.silu(self.in_proj_z(x).astype(jnp.float32))
        return self.out_proj(out), RecurrentPool(states, windows, ring)


def _decode(
    operands: tuple[jax.Array, ...], pool: RecurrentPool, context: StepContext
) -> tuple[jax.Array, jax.Array, replay.Ring | None]:
    count, (_, slots, ring_counts) = context.num_decode_rows, context.batch.decode
    q, k, v, log_gate, beta = (operand[:count] for operand in operands)
    if pool.ring is None:
        read_slots = jnp.maximum(slots, 0)
        out, states = gated_delta.decode(
            q, k, v, log_gate, beta, pool.states, read_slots, slots, backend=context.backend
        )
        return out, states, None
    rows = context.batch.rows[:count]
    return replay.decode(
        q, k, v, log_gate, beta, pool.states, pool.ring, slots, rows, ring_counts, backend=context.backend
    )


def _copy_slot(pool: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
    values, pool = read_rows(pool, source[None])
    return write_rows(pool, target[None], values)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)

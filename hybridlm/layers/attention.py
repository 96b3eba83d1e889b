"""The attention mixer: grouped heads, normed queries and keys, partial rotary positions and a gated output."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import Batch, PoolSizes, StepContext, write_rows
from hybridlm.layers.dense import Linear, RMSNorm
from hybridlm.layers.rotary import frequencies, interleaved_axes, rotate
from pallas_kernels import paged_attention


class PagePool(NamedTuple):
    keys: jax.Array  # [pages, kv heads, head size]
    values: jax.Array


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    rotary_base: float
    rotary_sections: tuple[int, ...]

    def build(self, hidden_size: int, eps: float, dtype: DTypeLike) -> "GatedAttention":
        return GatedAttention(self, hidden_size, eps, dtype)

    def empty_pool(self, sizes: PoolSizes, dtype: DTypeLike) -> PagePool:
        shape = (sizes.pages, self.kv_heads, self.head_size)
        return PagePool(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


class GatedAttention(nnx.Module):
    def __init__(self, config: AttentionConfig, hidden_size: int, eps: float, dtype: DTypeLike) -> None:
        self.config = config
        self.q_proj = Linear(hidden_size, 2 * config.heads * config.head_size, dtype)
        self.k_proj = Linear(hidden_size, config.kv_heads * config.head_size, dtype)
        self.v_proj = Linear(hidden_size, config.kv_heads * config.head_size, dtype)
        self.o_proj = Linear(config.heads * config.head_size, hidden_size, dtype)
        self.q_norm = RMSNorm(config.head_size, eps)
        self.k_norm = RMSNorm(config.head_size, eps)

    def __call__(self, x: jax.Array, pool: PagePool, context: StepContext) -> tuple[jax.Array, PagePool]:
        config, batch, tokens = self.config, context.batch, len(x)
        q, gate = jnp.split(self.q_proj(x).reshape(tokens, config.heads, -1), 2, axis=-1)
        k = self.k_proj(x).reshape(tokens, config.kv_heads, -1)
        v = self.v_proj(x).reshape(tokens, config.kv_heads, -1)
        angles = self._angles(batch)[:, None]
        q = rotate(self.q_norm(q), angles).astype(v.dtype)
        k = rotate(self.k_norm(k), angles).astype(v.dtype)

        # Written before any is read, so a segment sees the pages that another one fills in this step.
        keys = write_rows(pool.keys, batch.write_pages, k)
        values = write_rows(pool.values, batch.write_pages, v)
        rows = context.num_decode_rows
        decoded = paged_attention.decode(
            q[:rows], keys, values, context.page_table, batch.rows[:rows], batch.decode.lengths, backend=context.backend
        )
        prefilled = None
        if batch.prefill is not None:
            prefilled = paged_attention.prefill(
                q, keys, values, context.page_table, batch.prefill.queries, backend=context.backend
            )
        out = context.merge(decoded, prefilled) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(out.reshape(tokens, -1)), PagePool(keys, values)

    def _angles(self, batch: Batch) -> jax.Array:
        """For text, M-RoPE's three position axes are equal, which makes it the ordinary rotation."""
        rates = frequencies(self.config.rotary_size, self.config.rotary_base)
        positions = batch.positions[:, None] if batch.rotary_positions is None else batch.rotary_positions
        if positions.shape[1] > 1:
            positions = positions[:, interleaved_axes(len(rates), self.config.rotary_sections)]
        return positions.astype(jnp.float32) * rates

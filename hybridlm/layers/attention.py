"""The attention mixer: grouped heads over paged keys and values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.batch import Batch, PoolSizes, StepContext
from hybridlm.layers.dense import Linear, RMSNorm, project_each
from hybridlm.layers.rotary import RotaryScaling, frequencies, interleaved_axes
from hybridlm.parallel.split import Section, Split
from pallas_kernels import attention_inputs, paged_attention
from pallas_kernels.paged_attention import Prefix


class PagePool(NamedTuple):
    keys: jax.Array  # [pages, kv heads, head size], in the model's dtype or FP8 codes in uint8
    values: jax.Array


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int = 0
    """0 for no positions."""
    rotary_base: float = 0.0
    rotary_sections: tuple[int, ...] = ()
    gated: bool = True
    """The output has a sigmoid gate, which `q_proj` holds beside each head's query. It implies no norm."""
    scale: float | None = None
    """Of the scores, if not the inverse root of the head size."""
    rotary_scaling: RotaryScaling | None = None
    head_norm_offset: float | None = None
    """Each head's query and key are normed, and scaled by this plus a weight. None for no norm."""

    def build(self, hidden_size: int, eps: float, dtype: DTypeLike) -> "Attention":
        return Attention(self, hidden_size, eps, dtype)

    def floats_per_token(self, devices: int) -> int:
        """Three of the seven are the partial and the merged results of shared positions."""
        return 7 * self.heads * self.head_size // devices

    def empty_pool(self, sizes: PoolSizes, dtype: DTypeLike) -> PagePool:
        shape = (sizes.pages, self.kv_heads, self.head_size)
        stored = jnp.uint8 if sizes.kv_cache_dtype == "fp8" else dtype
        return PagePool(jnp.zeros(shape, stored), jnp.zeros(shape, stored))

    def pool_splits(self, sizes: PoolSizes) -> PagePool:
        """The pool, with a split in place of each array."""
        by_head: Any = Split(1, (Section("shared", self.kv_heads),))
        return PagePool(by_head, by_head)


class Attention(nnx.Module):
    def __init__(self, config: AttentionConfig, hidden_size: int, eps: float, dtype: DTypeLike) -> None:
        self.config = config
        self.eps = eps
        heads = Section("heads", config.heads, config.head_size)
        kv_heads = Section("shared", config.kv_heads, config.head_size)
        self.q_proj = Linear(hidden_size, (heads._replace(width=(1 + config.gated) * config.head_size),), dtype)
        self.k_proj = Linear(hidden_size, (kv_heads,), dtype)
        self.v_proj = Linear(hidden_size, (kv_heads,), dtype)
        self.o_proj = Linear((heads,), hidden_size, dtype)
        if config.head_norm_offset is not None:
            self.q_norm = RMSNorm(config.head_size, eps, config.head_norm_offset)
            self.k_norm = RMSNorm(config.head_size, eps, config.head_norm_offset)

    def __call__(
        self, x: jax.Array, pool: PagePool, context: StepContext, *, skips_first_token: bool = False
    ) -> tuple[jax.Array, PagePool]:
        config, batch, tokens = self.config, context.batch, len(x)
        projected, k, v = project_each(x, self.q_proj, self.k_proj, self.v_proj, backend=context.backend)
        projected = projected.reshape(tokens, -1, (1 + config.gated) * config.head_size)
        # The pages are written before any is read, so a segment sees those that another one fills in this step.
        q, pool = self._prepare(projected, k, v, pool, context)
        rows, pages = context.num_decode_rows, (*pool, context.page_table)
        options: dict[str, Any] = {"scale": config.scale, "backend": context.backend}
        if (shared := batch.shared) is not None:
            shared = shared._replace(first=jnp.maximum(shared.first, 1)) if skips_first_token else shared
            options["prefix"] = paged_attention.attend_shared(q, *pages, shared, **options)
        if skips_first_token:
            options["prefix"] = _past_first_token(options.get("prefix"), q.shape)
        decoded = paged_attention.decode(q[:rows], *pages, batch.rows[:rows], batch.decode.lengths, **options)
        prefilled = None
        if batch.prefill is not None:
            prefilled = paged_attention.prefill(q, *pages, batch.prefill.queries, **options)
        out = context.merge(decoded, prefilled)
        if config.gated:
            out *= jax.nn.sigmoid(projected[:, :, config.head_size :].astype(jnp.float32))
        return self.o_proj(out.reshape(tokens, -1)), pool

    def fill_pages(self, x: jax.Array, pool: PagePool, context: StepContext) -> PagePool:
        """Write the tokens' keys and values, and attend to nothing."""
        k, v = project_each(x, self.k_proj, self.v_proj, backend=context.backend)
        unused_queries = k.reshape(len(x), -1, self.config.head_size)
        return self._prepare(unused_queries, k, v, pool, context)[1]

    def _prepare(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: PagePool, context: StepContext
    ) -> tuple[jax.Array, PagePool]:
        config, batch = self.config, context.batch
        normed = config.head_norm_offset is not None
        q, keys, values = attention_inputs.prepare(
            q,
            k.reshape(len(q), -1, config.head_size),
            v.reshape(len(q), -1, config.head_size),
            *pool,
            batch.write_pages,
            norm_weights=(self.q_norm.weight[...], self.k_norm.weight[...]) if normed else None,
            norm_offset=config.head_norm_offset or 0.0,
            eps=self.eps,
            angles=self._angles(batch) if config.rotary_size else None,
            rotary_gain=config.rotary_scaling.gain if config.rotary_scaling else 1.0,
            backend=context.backend,
        )
        return q, PagePool(keys, values)

    def _angles(self, batch: Batch) -> jax.Array:
        """For text, M-RoPE's three position axes are equal, which makes it the ordinary rotation."""
        rates = frequencies(self.config.rotary_size, self.config.rotary_base, self.config.rotary_scaling)
        positions = batch.positions[:, None] if batch.rotary_positions is None else batch.rotary_positions
        if positions.shape[1] > 1:
            positions = positions[:, interleaved_axes(len(rates), self.config.rotary_sections)]
        return positions.astype(jnp.float32) * rates


def _past_first_token(prefix: Prefix | None, shape: tuple[int, ...]) -> Prefix:
    """A query that shares nothing gets a prefix of one token, with no weight."""
    skipped = Prefix(jnp.zeros(shape, "float32"), jnp.full(shape[:2], -jnp.inf, "float32"), jnp.ones(shape[0], "int32"))
    if prefix is None:
        return skipped
    shares = prefix.length > 0
    return jax.tree.map(lambda own, other: jnp.where(shares, own.T, other.T).T, prefix, skipped)

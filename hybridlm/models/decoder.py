"""The decoder that every family is an instance of."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from hybridlm.layers.attention import AttentionConfig, PagePool
from hybridlm.layers.batch import PoolSizes, StepContext
from hybridlm.layers.dense import GatedMLP, Linear, RMSNorm
from hybridlm.layers.gated_delta import GatedDeltaConfig, RecurrentPool

type MixerConfig = AttentionConfig | GatedDeltaConfig
type Pools = list[PagePool | RecurrentPool]
"""One entry per layer."""


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    mixers: tuple[MixerConfig, ...]

    @property
    def window_size(self) -> int:
        """How many earlier tokens the convolutions see."""
        widths = (mixer.convolution_width for mixer in self.mixers if isinstance(mixer, GatedDeltaConfig))
        return max(widths, default=2) - 1

    def empty_pools(self, sizes: PoolSizes, dtype: DTypeLike) -> Pools:
        return [mixer.empty_pool(sizes, dtype) for mixer in self.mixers]


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig, mixer: MixerConfig, dtype: DTypeLike) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mixer = mixer.build(config.hidden_size, config.norm_eps, dtype)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.mlp_width, dtype)

    def __call__(self, residual: jax.Array, pool: Any, context: StepContext) -> tuple[jax.Array, Any]:
        mixed, pool = self.mixer(self.input_layernorm(residual), pool, context)
        residual += mixed
        return residual + self.mlp(self.post_attention_layernorm(residual)), pool


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.embed_tokens = Linear(config.hidden_size, config.vocab_size, dtype)
        self.layers = nnx.List([Block(config, mixer, dtype) for mixer in config.mixers])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.lm_head = None if config.tied_embeddings else Linear(config.hidden_size, config.vocab_size, dtype)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.embed_tokens.weight[...].at[tokens].get(mode="clip")

    def __call__(self, embeddings: jax.Array, pools: Pools, context: StepContext) -> tuple[jax.Array, Pools]:
        """embeddings: [T, hidden]. Returns the residual stream, float32 [T, hidden], and the updated pools."""
        residual = embeddings.astype(jnp.float32)
        updated = []
        for layer, pool in zip(self.layers, pools, strict=True):
            residual, pool = layer(residual, pool, context)
            updated.append(pool)
        return residual, updated

    def logits(self, residual: jax.Array) -> jax.Array:
        return (self.lm_head or self.embed_tokens)(self.norm(residual), jnp.float32)

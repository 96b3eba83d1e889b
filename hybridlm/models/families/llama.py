"""Llama, which SmolLM2 is too: attention and a gated MLP in every layer, and no recurrent one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.models.decoder import DecoderConfig, LayerConfig
from hybridlm.models.positions import Positions, read_positions
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source

NAME = "Llama"
MODEL_TYPES: tuple[str, ...] = ("llama",)


def decoder_config(config: Mapping[str, Any], head_norm_offset: float | None = None) -> DecoderConfig:
    settings = Settings(config)
    settings.require("hidden_act", "silu")
    settings.require_plain_layers()
    hidden_size, depth = settings.size("hidden_size"), settings.size("num_hidden_layers")
    positions = read_positions(settings, 2048)
    mixer = replace(attention(settings, hidden_size, positions), head_norm_offset=head_norm_offset)
    kinds = {"full_attention": LayerConfig(mixer, MLPConfig(settings.size("intermediate_size")))}
    return DecoderConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        norm_eps=settings.epsilon("rms_norm_eps", 1e-6),
        tied_embeddings=settings.flag("tie_word_embeddings", False),
        max_positions=positions.limit,
        layers=tuple(settings.layers("layer_types", kinds, [*kinds] * depth, depth)),
        norm_offset=0.0,
    )


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    return [Source(name if name == "lm_head.weight" else f"model.{name.replace('.mixer.', '.self_attn.')}")]


def attention(settings: Settings, hidden_size: int, positions: Positions | None) -> AttentionConfig:
    heads = settings.grouped("num_attention_heads", 32, "num_key_value_heads", None)
    head_size = settings.head_size("head_dim", hidden_size // heads[0])
    if positions is None:
        return AttentionConfig(*heads, head_size, rotary_base=0, gated=False)  # fingerprints hold 0 here, not 0.0
    positions.parameters.require("partial_rotary_factor", 1)
    return AttentionConfig(
        *heads,
        head_size,
        rotary_size=head_size,
        rotary_base=positions.base,
        rotary_scaling=positions.scaling,
        gated=False,
    )

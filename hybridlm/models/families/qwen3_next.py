"""Qwen3-Next: as Qwen3.5-MoE, but its Gated DeltaNet projections are fused, and interleaved by key head."""

from collections.abc import Mapping
from typing import Any

from hybridlm.layers.gated_delta import GatedDeltaConfig
from hybridlm.models.decoder import DecoderConfig, FeedForwardConfig
from hybridlm.models.families import qwen3_5, qwen3_5_moe
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, in_layer, under

NAME = "Qwen3-Next"
MODEL_TYPES: tuple[str, ...] = ("qwen3_next",)


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    return qwen3_5.decoder_config(config, _mlp)


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    match in_layer(name):
        case (index, "mixer", rest) if isinstance(mixer := config.layers[index].mixer, GatedDeltaConfig):
            group = mixer.value_heads // mixer.key_heads
            qkvz = (mixer.key_size, mixer.key_size, group * mixer.value_size, group * mixer.value_size)
            fused = {
                "in_proj_qkv.weight": Source("in_proj_qkvz.weight", qkvz, (0, 1, 2), mixer.key_heads),
                "in_proj_z.weight": Source("in_proj_qkvz.weight", qkvz, (3,), mixer.key_heads),
                "in_proj_b.weight": Source("in_proj_ba.weight", (group, group), (0,), mixer.key_heads),
                "in_proj_a.weight": Source("in_proj_ba.weight", (group, group), (1,), mixer.key_heads),
            }
            return under([f"model.layers.{index}.linear_attn."], [fused.get(rest, Source(rest))])
    return qwen3_5_moe.tensor_sources(config, name)


def _mlp(text: Settings, index: int) -> FeedForwardConfig:
    dense_layers = text.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise ValueError(f"{text.name('mlp_only_layers')} must be a list of layer numbers.")
    if index in dense_layers or (index + 1) % text.size("decoder_sparse_step", 1) or text.get("num_experts") == 0:
        return qwen3_5.dense_mlp(text, index)
    return qwen3_5_moe.experts(text, count=512, active=10)

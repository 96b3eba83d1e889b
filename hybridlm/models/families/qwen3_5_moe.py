"""Qwen3.5 with a mixture of experts in every layer."""

from collections.abc import Mapping
from typing import Any

from hybridlm.layers.experts import ExpertsConfig, RouterConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.models.decoder import DecoderConfig
from hybridlm.models.families import qwen3_5
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, expert_sources, in_layer, under

NAME = "Qwen3.5-MoE"
MODEL_TYPES: tuple[str, ...] = ("qwen3_5_moe", "qwen3_5_moe_text")


def experts(text: Settings, *, count: int = 256, active: int = 8) -> ExpertsConfig:
    """`count` and `active` are the defaults."""
    count = text.size("num_experts", count)
    normalized = text.get("norm_topk_prob") is None or text.flag("norm_topk_prob", True)
    return ExpertsConfig(
        router=RouterConfig(count, text.size("num_experts_per_tok", active, maximum=count), normalized=normalized),
        expert=MLPConfig(text.size("moe_intermediate_size", 512)),
        shared=MLPConfig(text.size("shared_expert_intermediate_size", 512)),
        shared_gate=True,
    )


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    text = qwen3_5.text_settings(config)
    text.require_off("mlp_only_layers")
    text.require("decoder_sparse_step", 1)
    return qwen3_5.decoder_config(config, lambda text, _: experts(text))


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    match in_layer(name):
        case (index, "mlp", rest) if isinstance(mlp := config.layers[index].mlp, ExpertsConfig):
            module, _, rest = rest.partition(".")
            if module == "experts":
                sources = expert_sources(rest, mlp.expert.width)
            else:
                renamed = {"router": "gate", "shared": "shared_expert", "shared_gate": "shared_expert_gate"}
                sources = [Source(f"{renamed[module]}.{rest}")]
            return under((f"{prefix}layers.{index}.mlp." for prefix in qwen3_5.PREFIXES), sources)
    return qwen3_5.tensor_sources(config, name)

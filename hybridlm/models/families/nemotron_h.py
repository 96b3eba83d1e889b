"""Nemotron-H, which Nemotron Nano 2 and Nemotron 3 are too. A layer is one of Mamba2, attention, an MLP and experts."""

from collections.abc import Mapping
from typing import Any

from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.experts import ExpertsConfig, RouterConfig
from hybridlm.layers.mamba2 import Mamba2Config
from hybridlm.layers.mlp import MLPConfig
from hybridlm.models.decoder import DecoderConfig, LayerConfig
from hybridlm.models.families import mamba2
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, expert_sources, in_layer, under

NAME = "Nemotron-H"
MODEL_TYPES: tuple[str, ...] = ("nemotron_h",)


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    settings = Settings(config)
    settings.require_plain_layers()
    builders = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
        **dict.fromkeys(("*", "attention", "full_attention"), _attention),
        **dict.fromkeys(("-", "mlp"), _mlp),
        **dict.fromkeys(("E", "moe"), _experts),
    }
    key = next((key for key in ("layers_block_type", "layer_types") if settings.get(key)), "hybrid_override_pattern")
    return DecoderConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=settings.size("hidden_size"),
        norm_eps=settings.epsilon("layer_norm_epsilon", 1e-5),
        tied_embeddings=settings.flag("tie_word_embeddings", False),
        max_positions=settings.size("max_position_embeddings", 4096),
        layers=tuple(build(settings) for build in settings.layers(key, builders, None, None)),
        norm_offset=0.0,
    )


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    prefixes = ("backbone.", "model.")
    if (place := in_layer(name)) is None:
        renamed = {"embed_tokens.weight": "embeddings.weight", "norm.weight": "norm_f.weight"}
        return under(prefixes, [Source(renamed[name])]) if name in renamed else [Source(name)]
    index, module, rest = place
    if module.endswith("layernorm"):
        return under(prefixes, [Source(f"layers.{index}.norm.weight")])
    return under((f"{prefix}layers.{index}.mixer." for prefix in prefixes), _layer_sources(config.layers[index], rest))


def _layer_sources(layer: LayerConfig, name: str) -> list[Source]:
    if isinstance(layer.mixer, Mamba2Config):
        return [mamba2.mixer_source(layer.mixer, name)]
    if not isinstance(layer.mlp, ExpertsConfig):
        return [Source(name)]
    module, _, rest = name.partition(".")
    if module == "experts":
        return expert_sources(rest, layer.mlp.expert.width, gated=False)
    if module == "router":
        return [Source("gate.weight" if rest == "weight" else "gate.e_score_correction_bias")]
    renamed = {"shared": "shared_experts", "to_latent": "fc1_latent_proj", "from_latent": "fc2_latent_proj"}
    return [Source(f"{renamed[module]}.{rest}")]


def _mamba(settings: Settings) -> LayerConfig:
    settings.require("mamba_hidden_act", "silu")
    settings.require_off("use_bias", "mamba_proj_bias")
    heads, groups = settings.grouped("mamba_num_heads", 128, settings.spelling("n_groups", "mamba_n_groups"), 8)
    mixer = Mamba2Config(
        key_heads=groups,
        value_heads=heads,
        key_size=settings.head_size("ssm_state_size", 128),
        value_size=mamba2.checked_head_size(settings, "mamba_head_dim", settings.size("mamba_head_dim", 64)),
        convolution_width=settings.size(settings.spelling("conv_kernel", "mamba_d_conv"), 4, minimum=2),
        convolution_bias=settings.flag(settings.spelling("use_conv_bias", "mamba_conv_bias"), True),
        step_limits=mamba2.step_limits(settings, settings.spelling("time_step_limit", "mamba_dt_limit")),
    )
    return LayerConfig(mixer, None)


def _attention(settings: Settings) -> LayerConfig:
    heads = settings.grouped("num_attention_heads", 32, "num_key_value_heads", 8)
    head_size = settings.head_size("head_dim" if settings.get("head_dim") else "attention_head_dim", 128)
    return LayerConfig(AttentionConfig(*heads, head_size, gated=False), None)


def _squared_relu(settings: Settings, key: str) -> MLPConfig:
    settings.require("mlp_hidden_act", "relu2")
    return MLPConfig(settings.size(key), gated=False)


def _mlp(settings: Settings) -> LayerConfig:
    return LayerConfig(None, _squared_relu(settings, "intermediate_size"))


def _experts(settings: Settings) -> LayerConfig:
    count, groups = settings.grouped("n_routed_experts", 8, "n_group", 1)
    active_groups = settings.size("topk_group", 1, maximum=groups)
    if active_groups < groups and count < 2 * groups:
        raise ValueError(f"{settings.name('n_group')} must leave at least two experts in a group.")
    router = RouterConfig(
        count,
        active=settings.size("num_experts_per_tok", 2, maximum=count // groups * active_groups),
        sigmoid=True,
        groups=groups,
        active_groups=active_groups,
        normalized=settings.flag("norm_topk_prob", True),
        scale=settings.positive("routed_scaling_factor", 1),
    )
    experts = ExpertsConfig(
        router,
        expert=_squared_relu(settings, "moe_intermediate_size"),
        shared=_squared_relu(settings, "moe_shared_expert_intermediate_size"),
        latent_size=None if settings.get("moe_latent_size") is None else settings.size("moe_latent_size"),
    )
    return LayerConfig(None, experts)

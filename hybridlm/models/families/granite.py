"""Granite 4.0-H: Mamba2 and attention, each followed by an MLP, with or without routed experts beside it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hybridlm.layers.experts import ExpertsConfig, RouterConfig
from hybridlm.layers.mamba2 import Mamba2Config
from hybridlm.layers.mlp import MLPConfig
from hybridlm.models.decoder import DecoderConfig, FeedForwardConfig, LayerConfig, MixerConfig
from hybridlm.models.families import llama, mamba2
from hybridlm.models.positions import Positions, read_positions
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, expert_sources, gate_or_up, in_layer, under

NAME = "Granite 4.0-H"
MODEL_TYPES: tuple[str, ...] = ("granitemoehybrid",)


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    settings = Settings(config)
    settings.require("hidden_act", "silu")
    settings.require("normalization_function", "rmsnorm")
    settings.require_plain_layers()
    positions = read_positions(settings, 2048) if settings.get("position_embedding_type") == "rope" else None
    hidden_size, depth = settings.size("hidden_size"), settings.size("num_hidden_layers")
    attention = partial(_attention, positions=positions)
    builders: dict[str, Callable[[Settings, int], MixerConfig]] = {
        **dict.fromkeys(("mamba", "linear_attention"), _mamba),
        **dict.fromkeys(("attention", "full_attention"), attention),
    }
    kinds = settings.layers(settings.spelling("layer_types", "layers_block_type"), builders, ["mamba"] * depth, depth)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        norm_eps=settings.epsilon("rms_norm_eps", 1e-6),
        tied_embeddings=settings.flag("tie_word_embeddings", False),
        max_positions=positions.limit if positions else settings.size("max_position_embeddings", 2048),
        layers=tuple(LayerConfig(mixer(settings, hidden_size), _mlp(settings)) for mixer in kinds),
        norm_offset=0.0,
        embedding_scale=settings.positive("embedding_multiplier", 1),
        residual_scale=settings.positive("residual_multiplier", 1),
        logit_scale=1 / settings.positive("logits_scaling", 1),
    )


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    match in_layer(name):
        case (index, "mixer", rest) if isinstance(mixer := config.layers[index].mixer, Mamba2Config):
            return under([f"model.layers.{index}.mamba."], [mamba2.mixer_source(mixer, rest)])
        case (index, "mlp", rest) if mlp := config.layers[index].mlp:
            return under([f"model.layers.{index}."], _mlp_sources(mlp, rest))
    return llama.tensor_sources(config, name)


def _mamba(settings: Settings, hidden_size: int) -> MixerConfig:
    settings.require("mamba_proj_bias", False)
    heads, groups = settings.grouped("mamba_n_heads", 128, "mamba_n_groups", 1)
    head_size = settings.size("mamba_expand", 2) * hidden_size // heads
    if settings.get("mamba_d_head") != "auto":
        settings.require("mamba_d_head", head_size)
    return Mamba2Config(
        key_heads=groups,
        value_heads=heads,
        key_size=settings.head_size("mamba_d_state", 256),
        value_size=mamba2.checked_head_size(settings, "mamba_d_head", head_size),
        convolution_width=settings.size("mamba_d_conv", 4, minimum=2),
        convolution_bias=settings.flag("mamba_conv_bias", True),
        step_limits=mamba2.step_limits(settings, "time_step_limit"),
    )


def _attention(settings: Settings, hidden_size: int, positions: Positions | None) -> MixerConfig:
    scale = settings.positive("attention_multiplier", 1)
    return replace(llama.attention(settings, hidden_size, positions), scale=scale)


def _mlp(settings: Settings) -> FeedForwardConfig:
    shared = MLPConfig(settings.size("shared_intermediate_size", 1024))
    if not (count := settings.size("num_local_experts", 8, minimum=0)):
        return shared
    router = RouterConfig(count, settings.size("num_experts_per_tok", 2, maximum=count))
    return ExpertsConfig(router, MLPConfig(settings.size("intermediate_size")), shared)


def _mlp_sources(config: FeedForwardConfig, name: str) -> list[Source]:
    def linear(module: str, projection: str, mlp: MLPConfig) -> Source:
        if projection.startswith("down_proj"):
            return Source(f"{module}output_linear.weight")
        return gate_or_up(f"{module}input_linear.weight", projection, mlp.width)

    if isinstance(config, MLPConfig):
        return [linear("shared_mlp.", name, config)]
    module, _, rest = name.partition(".")
    if module == "shared":
        return [linear("shared_mlp.", rest, config.shared)]
    if module == "router":
        return under(["block_sparse_moe."], [Source("router.layer.weight"), Source("router.weight")])
    return under(["block_sparse_moe."], [linear("", rest, config.expert), *expert_sources(rest, config.expert.width)])

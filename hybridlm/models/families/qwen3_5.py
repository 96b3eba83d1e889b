"""Dense Qwen3.5, from the released vision-language layout or a text-only one. The other Qwen families build on it."""

from collections.abc import Callable, Mapping
from typing import Any

from hybridlm.inputs.validation import integer
from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.gated_delta import GatedDeltaConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.models.decoder import DecoderConfig, FeedForwardConfig, LayerConfig, MixerConfig
from hybridlm.models.positions import Positions, read_positions
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, in_layer, under

NAME = "Qwen3.5"
MODEL_TYPES: tuple[str, ...] = ("qwen3_5", "qwen3_5_text")
PREFIXES = ("model.language_model.", "model.")


def text_settings(config: Mapping[str, Any]) -> Settings:
    return Settings(config).section("text_config") if config.get("text_config") else Settings(config)


def dense_mlp(text: Settings, index: int) -> MLPConfig:
    return MLPConfig(text.size("intermediate_size"))


def decoder_config(
    config: Mapping[str, Any], mlp: Callable[[Settings, int], FeedForwardConfig] = dense_mlp
) -> DecoderConfig:
    text = text_settings(config)
    text.require("hidden_act", "silu")
    text.require_plain_layers()
    positions = read_positions(text, 32_768)
    attention = _attention(text, positions)
    kinds: dict[str, MixerConfig] = {"full_attention": attention, "linear_attention": _gated_delta(text)}
    depth, interval = text.size("num_hidden_layers"), text.size("full_attention_interval", 4)
    usual = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(depth)]
    mixers = text.layers("layer_types", kinds, usual, depth)
    return DecoderConfig(
        vocab_size=text.size("vocab_size"),
        hidden_size=text.size("hidden_size"),
        norm_eps=text.epsilon("rms_norm_eps", 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        max_positions=positions.limit,
        layers=tuple(LayerConfig(mixer, mlp(text, index)) for index, mixer in enumerate(mixers)),
    )


def tensor_sources(config: DecoderConfig, name: str) -> list[Source]:
    match in_layer(name):
        case (index, "mixer", rest):
            module = "self_attn" if isinstance(config.layers[index].mixer, AttentionConfig) else "linear_attn"
            name = f"layers.{index}.{module}.{rest}"
    return [Source(name)] if name == "lm_head.weight" else under(PREFIXES, [Source(name)])


def _attention(text: Settings, positions: Positions) -> AttentionConfig:
    text.require("attn_output_gate", True)
    rotary, head_size = positions.parameters, text.head_size("head_dim", 256)
    sections = rotary.get("mrope_section") or [11, 11, 10]
    if not isinstance(sections, list) or len(sections) != 3:
        raise ValueError(f"config.json needs three integers for mrope_section, and has {sections!r}.")
    return AttentionConfig(
        *text.grouped("num_attention_heads", None, "num_key_value_heads", text.size("num_key_value_heads")),
        head_size=head_size,
        rotary_size=int(head_size * rotary.positive("partial_rotary_factor", 0.25)),
        rotary_base=positions.base,
        rotary_scaling=positions.scaling,
        rotary_sections=tuple(integer("mrope_section in config.json", section, 0) for section in sections),
        head_norm_offset=1.0,
    )


def _gated_delta(text: Settings) -> GatedDeltaConfig:
    value_heads, key_heads = text.grouped("linear_num_value_heads", 32, "linear_num_key_heads", 16)
    return GatedDeltaConfig(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=text.head_size("linear_key_head_dim", 128),
        value_size=text.head_size("linear_value_head_dim", 128),
        convolution_width=text.size("linear_conv_kernel_dim", 4, minimum=2),
        sigmoid_gate=text.choice("output_gate_type", ("silu", "swish", "sigmoid")) == "sigmoid",
    )

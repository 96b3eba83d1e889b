"""Dense Qwen3.5, from the released vision-language layout or a text-only one."""

import math
from collections.abc import Mapping
from typing import Any

from hybridlm.inputs.images.settings import CHANNELS, PatchShape
from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.gated_delta import GatedDeltaConfig
from hybridlm.layers.vision import TowerConfig
from hybridlm.models.decoder import DecoderConfig, MixerConfig
from hybridlm.validation import integer, number
from pallas_kernels.checks import check_groups, check_head_size

MODEL_TYPES = ("qwen3_5", "qwen3_5_text")


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    """Read `config.json`. A setting that is left out has the default that transformers gives it."""
    text = config.get("text_config") or config
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    _require("rope_type", rope.get("rope_type", rope.get("type", "default")), "default")
    _require("hidden_act", text.get("hidden_act", "silu"), "silu")
    _require("attention_bias", text.get("attention_bias", False), False)
    _require("attn_output_gate", text.get("attn_output_gate", True), True)

    def size(name: str, default: int | None = None) -> int:
        value = text.get(name, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"config.json needs a positive integer for {name}, and has {value!r}.")
        return value

    def head(name: str, default: int) -> int:
        check_head_size(f"{name} in config.json", size(name, default))
        return size(name, default)

    def rotary(name: str, default: float) -> float:
        return number(f"{name} in config.json", rope.get(name, text.get(name, default)), above=0)

    head_size = head("head_dim", 256)
    sections = rope.get("mrope_section") or [11, 11, 10]
    if not isinstance(sections, list) or len(sections) != 3:
        raise ValueError(f"config.json needs three integers for mrope_section, and has {sections!r}.")
    attention = AttentionConfig(
        heads=size("num_attention_heads"),
        kv_heads=size("num_key_value_heads"),
        head_size=head_size,
        rotary_size=int(head_size * rotary("partial_rotary_factor", 0.25)),
        rotary_base=rotary("rope_theta", 10_000),
        rotary_sections=tuple(integer("mrope_section in config.json", section, 0) for section in sections),
    )
    gated_delta = GatedDeltaConfig(
        key_heads=size("linear_num_key_heads", 16),
        value_heads=size("linear_num_value_heads", 32),
        key_size=head("linear_key_head_dim", 128),
        value_size=head("linear_value_head_dim", 128),
        convolution_width=integer("linear_conv_kernel_dim in config.json", text.get("linear_conv_kernel_dim", 4), 2),
    )
    check_groups("num_attention_heads", attention.heads, "num_key_value_heads", attention.kv_heads)
    check_groups("linear_num_value_heads", gated_delta.value_heads, "linear_num_key_heads", gated_delta.key_heads)
    kinds: dict[str, MixerConfig] = {"full_attention": attention, "linear_attention": gated_delta}
    depth, interval = size("num_hidden_layers"), size("full_attention_interval", 4)
    layer_types = text.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(depth)
    ]
    if len(layer_types) != depth or not set(layer_types) <= set(kinds):
        raise ValueError(f"layer_types in config.json must be {depth} entries out of {sorted(kinds)}.")
    return DecoderConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_width=size("intermediate_size"),
        norm_eps=number("rms_norm_eps in config.json", text.get("rms_norm_eps", 1e-6), at_least=0),
        tied_embeddings=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        max_positions=size("max_position_embeddings", 32_768),
        mixers=tuple(kinds[kind] for kind in layer_types),
    )


def tensor_names(config: DecoderConfig, path: tuple[str | int, ...]) -> list[str]:
    """The names that a checkpoint may give to the decoder's parameter at `path`."""
    parts = [str(part) for part in path]
    if parts[0] == "lm_head":
        return [".".join(parts)]
    if "mixer" in parts:
        parts[2] = "self_attn" if isinstance(config.mixers[int(parts[1])], AttentionConfig) else "linear_attn"
    return [prefix + ".".join(parts) for prefix in ("model.language_model.", "model.")]


def tower_config(config: Mapping[str, Any], hidden_size: int) -> TowerConfig:
    """As `decoder_config`, for a `config.json` that has a `vision_config`."""
    vision = config["vision_config"]
    if not isinstance(vision, Mapping):
        raise ValueError("vision_config in config.json must be a JSON object.")
    rope = vision.get("rope_parameters") or {}

    def size(name: str, default: int) -> int:
        return integer(f"vision_config.{name} in config.json", vision.get(name, default), 1)

    _require("vision_config.hidden_act", vision.get("hidden_act", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
    _require("vision_config.in_channels", size("in_channels", CHANNELS), CHANNELS)
    _require("vision_config.out_hidden_size", size("out_hidden_size", 3584), hidden_size)
    positions = size("num_position_embeddings", 2304)
    tower = TowerConfig(
        depth=size("depth", 27),
        width=size("hidden_size", 1152),
        mlp_width=size("intermediate_size", 4304),
        heads=size("num_heads", 16),
        out_size=hidden_size,
        patch=PatchShape(size("patch_size", 16), size("temporal_patch_size", 2), size("spatial_merge_size", 2)),
        position_side=math.isqrt(positions),
        rotary_base=number("vision_config.rope_theta in config.json", rope.get("rope_theta", 10_000), above=0),
    )
    _require("vision_config.num_position_embeddings", positions, tower.position_side**2)
    if tower.width % (4 * tower.heads):
        raise ValueError("In config.json, vision_config.hidden_size must be a multiple of 4 times num_heads.")
    return tower


def placeholder_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, int]:
    """The tokens that stand for an image and for a video."""
    return (
        integer("image_token_id in config.json", config.get("image_token_id", 248_056), 0, vocab_size - 1),
        integer("video_token_id in config.json", config.get("video_token_id", 248_057), 0),
    )


def tower_tensor_names(path: tuple[str | int, ...]) -> list[str]:
    """As `tensor_names`, for the vision tower."""
    name = ".".join(map(str, path))
    if path[0] == "patch_embed":
        name = "pos_embed.weight" if path[1] == "positions" else f"patch_embed.proj.{path[1]}"
    return [prefix + name for prefix in ("model.visual.", "visual.")]


def _require(name: str, value: object, supported: object) -> None:
    if value != supported:
        raise ValueError(f"{name}={value!r} in config.json is not supported. Use a checkpoint with {supported!r}.")

"""The vision tower of Qwen3.5, dense or with experts."""

import math
from collections.abc import Mapping
from typing import Any

from hybridlm.inputs.images.settings import CHANNELS, PatchShape
from hybridlm.layers.vision import TowerConfig
from hybridlm.models.families import qwen3_5
from hybridlm.models.positions import rotary_parameters
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source, under


def tower_config(config: Mapping[str, Any], hidden_size: int) -> TowerConfig:
    """For a `config.json` that has a `vision_config`."""
    vision = Settings(config).section("vision_config")
    size = vision.size
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision.require("in_channels", CHANNELS)
    vision.require_off("deepstack_visual_indexes")
    Settings(rotary_parameters(qwen3_5.text_settings(config))).require("mrope_interleaved", True)
    if size("out_hidden_size", 3584) != hidden_size:
        raise ValueError(f"{vision.name('out_hidden_size')} must be the decoder's hidden_size, {hidden_size}.")
    tower = TowerConfig(
        depth=size("depth", 27),
        width=size("hidden_size", 1152),
        mlp_width=size("intermediate_size", 4304),
        heads=size("num_heads", 16),
        out_size=hidden_size,
        patch=PatchShape(size("patch_size", 16), size("temporal_patch_size", 2), size("spatial_merge_size", 2)),
        position_side=math.isqrt(size("num_position_embeddings", 2304)),
        rotary_base=vision.section("rope_parameters").positive("rope_theta", 10_000),
    )
    vision.require("num_position_embeddings", tower.position_side**2)
    if tower.width % (4 * tower.heads):
        raise ValueError("In config.json, vision_config.hidden_size must be a multiple of 4 times num_heads.")
    return tower


def placeholder_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, int]:
    """The tokens that stand for an image and for a video."""
    settings = Settings(config)
    return (
        settings.size("image_token_id", 248_056, minimum=0, maximum=vocab_size - 1),
        settings.size("video_token_id", 248_057, minimum=0),
    )


def tensor_sources(name: str) -> list[Source]:
    module, _, rest = name.partition(".")
    if module == "patch_embed":
        name = "pos_embed.weight" if rest == "positions" else f"patch_embed.proj.{rest}"
    return under(("model.visual.", "visual."), [Source(name)])

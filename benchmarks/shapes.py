"""The sizes of the released dense Qwen3.5 models, for runs on random weights."""

import json
from pathlib import Path
from types import MappingProxyType
from typing import Any

_NAMES = (
    "hidden_size",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_value_heads",
    "tie_word_embeddings",
)
SHAPES = MappingProxyType(
    {
        "0.8B": (1024, 24, 3584, 8, 2, 16, True),
        "4B": (2560, 32, 9216, 16, 4, 32, True),
        "9B": (4096, 32, 12288, 16, 4, 32, False),
    }
)
_TOWER_NAMES = ("depth", "hidden_size", "intermediate_size", "num_heads")
_TOWERS = MappingProxyType({"0.8B": (12, 768, 3072, 12), "4B": (24, 1024, 4096, 16), "9B": (27, 1152, 4304, 16)})
IMAGE_TOKEN_ID = 248_056


def write_config(size: str, folder: Path, *, with_tower: bool = False) -> None:
    """The sizes that are left out are the same in every release, and are the loader's defaults."""
    common = {"vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7}
    text = common | dict(zip(_NAMES, SHAPES[size], strict=True))
    config: dict[str, Any] = {"model_type": "qwen3_5", "text_config": text}
    if with_tower:
        tower = dict(zip(_TOWER_NAMES, _TOWERS[size], strict=True))
        config["vision_config"] = tower | {"out_hidden_size": text["hidden_size"]}
        processor = {"min_pixels": 1 << 16, "max_pixels": 1 << 24, "image_mean": 0.5, "image_std": 0.5}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "config.json").write_text(json.dumps(config))

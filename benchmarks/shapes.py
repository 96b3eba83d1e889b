"""The sizes of the released dense Qwen3.5 models, for runs on random weights."""

import json
from pathlib import Path
from types import MappingProxyType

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


def write_config(size: str, folder: Path) -> Path:
    """The sizes that are left out are the same in every release, and are the loader's defaults."""
    common = {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
    }
    (folder / "config.json").write_text(json.dumps(common | dict(zip(_NAMES, SHAPES[size], strict=True))))
    return folder

"""The configs of the models that the check runs with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from benchmarks.shapes import write_config

_TOY_TEXT = MappingProxyType(
    {
        "vocab_size": 256,
        "max_position_embeddings": 512,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
)
_TOY_TOWER = MappingProxyType(
    {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 32}
)
_TOY_PROCESSOR = MappingProxyType({"min_pixels": 32 * 32, "max_pixels": 128 * 128})
# Where Qwen3.5-35B-A3B differs from the 9B, beside its experts.
_SPARSE_TEXT = MappingProxyType({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})
SPARSE = "35B-A3B"
# As releases are, these leave the embedding, the head and the vision tower wide.
_WIDE = ("lm_head", "model.visual")
_QUANTIZATION_CONFIGS = MappingProxyType(
    {
        "block-fp8": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": list(_WIDE)},
        "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128},
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": list(_WIDE)},
    }
)
NARROW_WEIGHTS = ("int8", "fp8", *_QUANTIZATION_CONFIGS)
"""The values of the option `quantization`, and the formats of releases."""


def narrow_options(weights: str | None) -> dict[str, Any]:
    """The options that give a model with random weights one of NARROW_WEIGHTS. None leaves it wide."""
    if weights is not None and weights in _QUANTIZATION_CONFIGS:
        return {"hf_overrides": {"quantization_config": _QUANTIZATION_CONFIGS[weights]}}
    return {"quantization": weights}


@contextmanager
def model_folder(shape: str, *, toy: bool, layers: int | None = None) -> Iterator[Path]:
    """A shape of benchmarks/shapes.py or SPARSE, with its vision tower. `layers` keeps only the decoder's first."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_config("9B" if shape == SPARSE else shape, folder, with_tower=True)
        config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        text = config["text_config"]
        if shape == SPARSE:
            count, active, width = (2, 1, 32) if toy else (256, 8, 512)
            text |= {**_SPARSE_TEXT, "num_experts": count, "num_experts_per_tok": active}
            text |= {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
            config["model_type"], config["vision_config"]["out_hidden_size"] = "qwen3_5_moe", text["hidden_size"]
        if toy:
            text |= _TOY_TEXT
            config |= {"vision_config": dict(_TOY_TOWER), "image_token_id": 254, "video_token_id": 255}
            (folder / "preprocessor_config.json").write_text(json.dumps(dict(_TOY_PROCESSOR)))
        text["num_hidden_layers"] = min(layers or text["num_hidden_layers"], text["num_hidden_layers"])
        (folder / "config.json").write_text(json.dumps(config))
        yield folder

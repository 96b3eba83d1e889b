"""Dense Qwen3: a Llama that norms each head's query and key."""

from collections.abc import Mapping
from typing import Any

from hybridlm.models.decoder import DecoderConfig
from hybridlm.models.families import llama

NAME = "Qwen3"
MODEL_TYPES: tuple[str, ...] = ("qwen3",)

tensor_sources = llama.tensor_sources


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    defaults = {"head_dim": 128, "num_key_value_heads": 32, "max_position_embeddings": 32_768}
    defaults["use_sliding_window"] = False
    return llama.decoder_config({**defaults, **config}, head_norm_offset=0.0)

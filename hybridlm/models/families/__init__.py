"""One file for each family of models. docs/models.md shows how to add one."""

from collections.abc import Mapping
from typing import Any, Protocol

from hybridlm.models.decoder import DecoderConfig
from hybridlm.models.families import granite, llama, nemotron_h, qwen3, qwen3_5, qwen3_5_moe, qwen3_next
from hybridlm.models.sources import Source


class Family(Protocol):
    NAME: str
    MODEL_TYPES: tuple[str, ...]

    def decoder_config(self, config: Mapping[str, Any]) -> DecoderConfig:
        """Read `config.json`. A setting that is left out has the default that transformers gives it."""

    def tensor_sources(self, config: DecoderConfig, name: str) -> list[Source]:
        """Where a model's files may keep the decoder's parameter `name`."""


FAMILIES: tuple[Family, ...] = (qwen3_5, qwen3_5_moe, qwen3_next, granite, nemotron_h, llama, qwen3)

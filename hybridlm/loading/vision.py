"""Decides whether an engine serves images, and with which tower and settings."""

import logging
from typing import NamedTuple

from jax.typing import DTypeLike

from hybridlm.inputs.images import NO_TOWER, ImageSettings, NoImages
from hybridlm.inputs.images.settings import read_settings
from hybridlm.layers.vision import VisionTower
from hybridlm.loading.model_files import ModelFiles
from hybridlm.models.families import qwen_vision
from hybridlm.options import Options

logger = logging.getLogger(__name__)

DEFAULT_IMAGES_PER_PROMPT = 999  # as in vLLM


class Vision(NamedTuple):
    tower: VisionTower
    settings: ImageSettings


def find_vision(files: ModelFiles, options: Options, dtype: DTypeLike) -> Vision | NoImages:
    """The tower has only shapes so far."""
    limit = (options.limit_mm_per_prompt or {}).get("image", DEFAULT_IMAGES_PER_PROMPT)
    if not files.settings.get("vision_config"):
        return NO_TOWER
    if not limit:
        return NoImages("limit_mm_per_prompt allows none")
    processor = files.image_processor()
    if not processor:
        logger.warning("Only text is served: the model has a vision tower, but no preprocessor_config.json.")
        return NoImages("the model has no preprocessor_config.json")
    config = qwen_vision.tower_config(files.settings, files.config.hidden_size)
    ids = qwen_vision.placeholder_ids(files.settings, files.config.vocab_size)
    settings = read_settings(processor, options.mm_processor_kwargs or {}, config.patch, *ids, max_per_prompt=limit)
    return Vision(VisionTower(config, dtype), settings)

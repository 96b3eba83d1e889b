"""What a started engine knows of its model and its own limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hybridlm.engine.detokenizer import Vocabulary
from hybridlm.inputs import Tokenizer
from hybridlm.inputs.images import NO_TOWER, ImageSettings, NoImages


@dataclass(frozen=True)
class ModelInfo:
    """It never changes, so any thread may read it."""

    tokenizer: Tokenizer | None
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_model_len: int
    max_logprobs: int
    share_prefixes: bool
    token_text: Callable[[int], str | None]
    images: ImageSettings | NoImages = NO_TOWER
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `SamplingParams` that the model's generation_config.json sets."""
    max_num_seqs: int = 1
    dtype: str = "float32"
    folder: Path = Path()
    model_type: str = ""
    architectures: tuple[str, ...] = ()
    name: str = ""
    """As it was given."""
    kv_cache_dtype: str = "auto"

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return None if self.tokenizer is None else Vocabulary(self.tokenizer)

    @property
    def max_images(self) -> int:
        """In one prompt. 0 if images are not served."""
        return self.images.max_per_prompt if isinstance(self.images, ImageSettings) else 0

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("The model's folder has no tokenizer.")
        return self.tokenizer

"""Everything about a model and its options that decides which kernels run, and at which sizes."""

from typing import NamedTuple, Self

from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.layers.vision import VisionTower
from hybridlm.layers.weight import Weight
from hybridlm.loading.narrow_format import NarrowFormat
from hybridlm.loading.weights import all_parameters
from hybridlm.models.decoder import Decoder, MixerConfig
from hybridlm.models.draft_layer import DraftLayer


class Shapes(NamedTuple):
    """The cases are made from this alone, and a verdict is kept under it. So no size can escape the verdict's key."""

    dtype: str
    devices: int
    hidden_size: int
    mixers: tuple[MixerConfig, ...]
    ring_length: int
    max_drafts: int
    stacks: tuple[tuple[int, ...], ...]
    """One device's part of the experts' wide matrices: [experts, outputs, inputs]."""
    narrow: tuple[tuple[NarrowFormat, tuple[int, ...]], ...]
    """One device's part of each narrow matrix or stack that is multiplied. No kernel sees an order of inputs."""
    tower_heads: tuple[int, int] | None
    """Their number and their size."""
    vocab_size: int
    num_ranked: int
    kv_cache_dtype: str

    @classmethod
    def of(
        cls,
        model: Decoder,
        tower: VisionTower | None,
        *,
        ring_length: int,
        devices: int,
        max_logprobs: int,
        max_drafts: int = 0,
        kv_cache_dtype: str = "auto",
        draft: DraftLayer | None = None,
    ) -> Self:
        config = model.config
        stacks, narrow = set(), set()
        for param in all_parameters(model, tower, draft).values():
            weight = param.get_value()
            if param is model.embed_tokens.weight and model.lm_head is not None:
                continue  # it is only looked up
            if isinstance(weight, NarrowWeight):
                form = NarrowFormat.of(weight.values)._replace(order=False)
                narrow.add((form, param.split.part_shape(weight.shape, devices)))
            elif isinstance(weight, Weight) and len(weight.shape) == 3:
                stacks.add(param.split.part_shape(weight.shape, devices))
        return cls(
            dtype=model.dtype.name,
            devices=devices,
            hidden_size=config.hidden_size,
            mixers=tuple(dict.fromkeys(config.mixers)),
            ring_length=ring_length,
            max_drafts=max_drafts,
            stacks=tuple(sorted(stacks)),
            narrow=tuple(sorted(narrow, key=repr)),
            tower_heads=None if tower is None else (tower.config.heads, tower.config.width // tower.config.heads),
            vocab_size=config.vocab_size,
            num_ranked=min(max_logprobs + 1, config.vocab_size),
            kv_cache_dtype=kv_cache_dtype,
        )

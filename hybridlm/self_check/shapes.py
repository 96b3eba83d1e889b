"""Everything about a model and its options that decides which kernels run, and at which sizes."""

from typing import NamedTuple, Self

from hybridlm.layers.experts import Experts
from hybridlm.layers.vision import VisionTower
from hybridlm.models.decoder import Decoder, MixerConfig
from hybridlm.runner.definition import FlatModule


class Shapes(NamedTuple):
    """The cases are made from this alone, and a verdict is kept under it. So no size can escape the verdict's key."""

    dtype: str
    devices: int
    hidden_size: int
    mixers: tuple[MixerConfig, ...]
    ring_length: int
    max_drafts: int
    stacks: tuple[tuple[int, ...], ...]
    """One device's part of the experts' matrices: [experts, outputs, inputs]."""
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
    ) -> Self:
        config = model.config
        mlps = {layer.config.mlp: layer.mlp for layer in model.layers if layer.config.mlp}
        experts = [FlatModule(mlp.experts) for mlp in mlps.values() if isinstance(mlp, Experts)]
        stacks = {
            split.part_shape(weight.shape, devices)
            for module in experts
            for weight, split in zip(module.weights, module.splits, strict=True)
        }
        return cls(
            dtype=model.dtype.name,
            devices=devices,
            hidden_size=config.hidden_size,
            mixers=tuple(dict.fromkeys(config.mixers)),
            ring_length=ring_length,
            max_drafts=max_drafts,
            stacks=tuple(sorted(stacks)),
            tower_heads=None if tower is None else (tower.config.heads, tower.config.width // tower.config.heads),
            vocab_size=config.vocab_size,
            num_ranked=min(max_logprobs + 1, config.vocab_size),
            kv_cache_dtype=kv_cache_dtype,
        )

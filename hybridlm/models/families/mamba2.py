"""What the Mamba2 families read alike."""

import math

from hybridlm.layers.mamba2 import Mamba2Config
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source
from hybridlm.parallel.split import Split
from pallas_kernels.checks import check_columns


def checked_head_size(settings: Settings, key: str, size: int) -> int:
    check_columns(settings.name(key), size)
    return size


def step_limits(settings: Settings, key: str) -> tuple[float, float]:
    """Infinity is written bare, or by transformers 5 as an object."""
    limits = settings.get(key) or [0.0, math.inf]
    match limits:
        case [int() | float() as low, {"__float__": "Infinity"}] if low >= 0:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    raise ValueError(f"{settings.name(key)} must be a lowest and a highest step, got {limits!r}.")


def mixer_source(config: Mamba2Config, name: str) -> Source:
    """The released weights fuse the three input projections."""
    fused = ("in_proj_z.weight", "in_proj_xbc.weight", "in_proj_dt.weight")
    if name not in fused:
        return Source(name)
    pieces = config.value_heads * config.value_size, Split(0, config.channels).length, config.value_heads
    return Source("in_proj.weight", pieces, (fused.index(name),))

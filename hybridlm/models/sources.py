"""Where a model's files keep a parameter."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

EACH_EXPERT = "{expert}"


class Source(NamedTuple):
    """A tensor, or with `EACH_EXPERT` in the name, one tensor for each expert.

    In a fused tensor the rows are `repeats` runs of `pieces`. The parameter is the pieces numbered in `taken`, one
    after another, each with its rows from all the runs.
    """

    name: str
    pieces: tuple[int, ...] = ()
    taken: tuple[int, ...] = ()
    repeats: int = 1

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], self.repeats * sum(self.pieces), shape[-1]) if self.pieces else shape

    def select(self, tensor: np.ndarray) -> np.ndarray:
        if not self.pieces:
            return tensor
        *stack, _, columns = tensor.shape
        runs, starts = tensor.reshape(*stack, self.repeats, -1, columns), [0, *accumulate(self.pieces)]
        rows = [runs[..., starts[index] : starts[index + 1], :].reshape(*stack, -1, columns) for index in self.taken]
        return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=-2)


def in_layer(name: str) -> tuple[int, str, str] | None:
    """For `layers.3.mixer.norm.weight`: 3, `mixer` and `norm.weight`."""
    if not name.startswith("layers."):
        return None
    _, index, module, rest = name.split(".", 3)
    return int(index), module, rest


def under(prefixes: Iterable[str], sources: list[Source]) -> list[Source]:
    return [source._replace(name=prefix + source.name) for prefix in prefixes for source in sources]


def gate_or_up(name: str, projection: str, width: int) -> Source:
    """Of a tensor that holds `gate_proj` above `up_proj`."""
    return Source(name, (width, width), (int(projection.startswith("up_proj")),))


def expert_sources(projection: str, width: int, *, gated: bool = True) -> list[Source]:
    """For `up_proj.weight` and its like, under `experts.`: all experts in one tensor, or one tensor each."""
    fused = Source(f"experts.{projection.removesuffix('.weight')}")
    if gated and not projection.startswith("down_proj"):
        fused = gate_or_up("experts.gate_up_proj", projection, width)
    return [fused, Source(f"experts.{EACH_EXPERT}.{projection}")]

"""The frequencies of rotary positions, for the decoder's attention and the vision tower's."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RotaryScaling:
    """Stretches a model's positions: a pair of features turns up to `factor` times slower. Here all pairs do."""

    factor: float
    gain: float = 1.0
    """Multiplies the features that turn, in queries and in keys."""

    def slowed_share(self, rates: np.ndarray, base: float) -> np.ndarray:
        """For each pair, from 0 if it keeps its rate to 1 if it is slowed in full."""
        return np.ones_like(rates)


@dataclass(frozen=True, kw_only=True)
class BandScaling(RotaryScaling):
    """Llama 3's form. Within `trained_positions`, a pair that makes few turns is slowed, and one with many is not."""

    trained_positions: int
    few_turns: float
    many_turns: float

    def slowed_share(self, rates: np.ndarray, base: float) -> np.ndarray:
        turns = self.trained_positions * rates / (2 * math.pi)
        return np.clip((self.many_turns - turns) / (self.many_turns - self.few_turns), 0, 1)


@dataclass(frozen=True, kw_only=True)
class YarnScaling(BandScaling):
    """YaRN (Peng et al., 2023). Between the two bands, the share is linear in the pair's index and not in its turns."""

    whole_pairs: bool
    """Rounds the range between the bands outward."""

    def slowed_share(self, rates: np.ndarray, base: float) -> np.ndarray:
        pairs = len(rates)
        first, last = (
            pairs * math.log(self.trained_positions / (2 * math.pi * turns), base)
            for turns in (self.many_turns, self.few_turns)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)  # the bound of transformers, which counts features
        return np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)


def frequencies(size: int, base: float, scaling: RotaryScaling | None = None) -> np.ndarray:
    """One for each pair of `size` features, in float32."""
    rates = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if scaling is None:
        return rates
    share = scaling.slowed_share(rates, base)
    return rates * (1 - share) + rates / scaling.factor * share


def interleaved_axes(count: int, sections: tuple[int, ...]) -> np.ndarray:
    """M-RoPE: the axis that each of `count` frequencies follows.

    Time, height and width take turns until an axis has had its section. Time gets what is left.
    """
    turn, axis = np.divmod(np.arange(count), 3)
    return np.where(turn < np.array(sections)[axis], axis, 0)

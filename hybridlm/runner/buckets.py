"""The sizes that steps are padded to. Each costs a compilation at start-up, and each gap costs padding."""

from bisect import bisect_left
from typing import NamedTuple, Self

from hybridlm.scheduler import Limits

_FREE_CPU_WORK = 100_000_000
"""Tokens times parameters that a CPU gets through in a few milliseconds. A bucket that saves less is not compiled."""
_STEP_TOKENS = 32
"""On a CPU, reading the weights for one more step costs about what this many tokens do."""


class Buckets(NamedTuple):
    rows: list[int]
    tokens: list[int]
    queries: list[int]
    """Positions that are scored at once. The logits of the most fit in the sampler's workspace."""
    step_cost: int
    """The padding, in tokens, that costs as much as one more step."""

    @classmethod
    def fit(cls, limits: Limits, num_parameters: int, *, on_gpu: bool) -> Self:
        max_rows = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        gap = 1 if on_gpu else max(1, _FREE_CPU_WORK // num_parameters)
        most_queries = min(2 * max_rows, limits.max_num_batched_tokens)
        return cls(
            rows=_sizes(max_rows, gap, halfway_from=32),
            tokens=_sizes(limits.max_num_batched_tokens, max(gap, 64 if on_gpu else 16), halfway_from=32),
            queries=[*(most_queries // part for part in (16, 4) if most_queries // part >= gap), most_queries],
            step_cost=limits.max_num_batched_tokens if on_gpu else max(_STEP_TOKENS, 16 * gap),
        )

    def trim(self, tokens: int) -> int:
        """How many of `tokens` to take now: all, or a full smaller bucket if two steps cost less than the padding."""
        index = bisect_left(self.tokens, tokens)
        if index == 0:
            return tokens
        lower = self.tokens[index - 1]
        in_two_steps = lower + round_up(tokens - lower, self.tokens) + self.step_cost
        return lower if in_two_steps < self.tokens[index] else tokens


def round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]


def _sizes(largest: int, gap: int, halfway_from: int) -> list[int]:
    """Powers of two and, from `halfway_from` on, the sizes halfway between them, at least `gap` apart."""
    sizes = [0]
    for exponent in range(largest.bit_length()):
        power = 1 << exponent
        for size in (power, power * 3 // 2) if power >= halfway_from else (power,):
            if sizes[-1] + gap <= size < largest:
                sizes.append(size)
    return [*sizes[1:], largest]

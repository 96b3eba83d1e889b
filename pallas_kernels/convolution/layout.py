"""Where the convolution finds its inputs, and how its result is divided."""

from itertools import accumulate
from typing import NamedTuple

import jax

NORM_EPS = 1e-6


class Windows(NamedTuple):
    """Where each of T tokens finds its W predecessors. All int32.

    A source indexes the packed tokens followed by the windows of `read_slots`, oldest token first.
    """

    read_slots: jax.Array  # [R]
    token_sources: jax.Array  # [T, W]
    write_slots: jax.Array  # [S], -1 for none
    window_sources: jax.Array  # [S, W]


class Parts(NamedTuple):
    """The channels, as consecutive arrays of `widths`.

    The first `len(lengths)` parts consist of heads of `head_size`, and each head is scaled to that Euclidean length.
    """

    widths: tuple[int, ...]
    head_size: int = 0
    lengths: tuple[float, ...] = ()

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.widths[:-1])]

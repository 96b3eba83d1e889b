"""The frequencies of rotary positions, for the decoder's attention and the vision tower's."""

import numpy as np


def frequencies(size: int, base: float) -> np.ndarray:
    """One for each pair of `size` features."""
    return 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)


def interleaved_axes(count: int, sections: tuple[int, ...]) -> np.ndarray:
    """M-RoPE: the axis that each of `count` frequencies follows.

    Time, height and width take turns until an axis has had its section. Time gets what is left.
    """
    turn, axis = np.divmod(np.arange(count), 3)
    return np.where(turn < np.array(sections)[axis], axis, 0)

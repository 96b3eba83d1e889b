"""An image in the form that the engine keeps while its request is open."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """`rows` by `columns` tokens, in reading order. The patches that merge into one token lie next to one another."""

    rows: int
    columns: int
    patches: np.ndarray
    """uint8 [patches, channels, pixels] for the device to normalize, which is an eighth of the memory, or else float32
    [patches, channels * frames * pixels], normalized already."""
    digest: bytes
    """Covers all that the vision tower's output depends on, besides its weights. Saved caches rely on it."""

    @classmethod
    def of(cls, rows: int, columns: int, patches: np.ndarray, normalization: bytes = b"") -> Self:
        digest = hashlib.sha256(f"{rows} {columns} {patches.dtype.name} {len(normalization)} ".encode() + normalization)
        digest.update(patches.data)
        return cls(rows, columns, patches, digest.digest())

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class PendingImage(NamedTuple):
    """An image whose header has been checked. The costly work waits until the whole prompt is known to fit."""

    num_tokens: int
    prepare: Callable[[], PreparedImage]
    seconds: float = 0.0
    """A rough estimate of the processor time that `prepare` takes."""


class ImageSpan(NamedTuple):
    """Where an image's tokens lie in a prompt."""

    start: int
    image: PreparedImage

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens

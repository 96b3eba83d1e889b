"""How an array is divided among devices.

The *whole* array is what a single device would hold. The *spread* array is the devices' parts laid end to end along the
split axis, which is what JAX shards. It differs from the whole one in order, in repeated heads and in padding.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class Section(NamedTuple):
    """`items` of `width` entries each, which are dealt to the devices in order.

    The devices must divide `heads`. `shared` heads serve groups of those, and are repeated if there are too few.
    `features` are filled up with zeros.
    """

    kind: Literal["heads", "shared", "features"]
    items: int
    width: int = 1

    def allows(self, devices: int) -> bool:
        return (
            self.kind == "features"
            or self.items % devices == 0
            or (self.kind == "shared" and devices % self.items == 0)
        )

    def part_length(self, devices: int) -> int:
        return -(-self.items // devices) * self.width

    def part_start(self, rank: int, devices: int) -> int:
        if self.kind == "shared":
            return rank * self.items // devices * self.width
        return rank * self.part_length(devices)


@dataclass(frozen=True)
class Split:
    """Along `axis` the array is `sections`, one after another, and a device holds its share of each."""

    axis: int
    sections: tuple[Section, ...]

    @property
    def length(self) -> int:
        return sum(section.items * section.width for section in self.sections)

    def part_length(self, devices: int) -> int:
        return sum(section.part_length(devices) for section in self.sections)

    def part_shape(self, shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
        """`shape` is that of the whole array or the spread one."""
        return self._resized(shape, self.part_length(devices))

    def spread_shape(self, shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
        return self._resized(shape, devices * self.part_length(devices))

    def part(self, whole: Any, rank: int, devices: int) -> Any:
        """Of a NumPy or a JAX array."""
        if devices == 1 or not self.sections:
            return whole
        xp, pieces, offset = whole.__array_namespace__(), [], 0
        for section in self.sections:
            start, length = offset + section.part_start(rank, devices), section.part_length(devices)
            offset += section.items * section.width
            piece = whole[(slice(None),) * self.axis + (slice(start, min(start + length, offset)),)]
            pieces += [piece, xp.zeros(self._resized(whole.shape, length - piece.shape[self.axis]), whole.dtype)]
        return xp.concatenate(pieces, axis=self.axis)

    def spread(self, whole: np.ndarray, devices: int) -> np.ndarray:
        if devices == 1 or not self.sections:
            return whole
        return np.concatenate([self.part(whole, rank, devices) for rank in range(devices)], axis=self.axis)

    def whole(self, spread: np.ndarray, devices: int) -> np.ndarray:
        if devices == 1 or not self.sections:
            return spread
        # Entries are numbered from 1, as padding reads 0.
        numbers, places = np.unique(
            Split(0, self.sections).spread(np.arange(1, self.length + 1), devices), return_index=True
        )
        return spread.take(places[numbers > 0], axis=self.axis)

    def _resized(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        return (*shape[: self.axis], length, *shape[self.axis + 1 :]) if self.sections else tuple(shape)


REPLICATED = Split(0, ())


def allowed_sizes(splits: Iterable[Split]) -> list[int]:
    """The numbers of devices that divide the heads."""
    sections = {section for split in splits for section in split.sections if section.kind != "features"}
    most = max((section.items for section in sections), default=1)
    return [size for size in range(1, most + 1) if all(section.allows(size) for section in sections)]


def check_devices(splits: Iterable[Split], devices: int) -> None:
    if devices not in (sizes := allowed_sizes(splits)):
        raise ValueError(
            f"tensor_parallel_size={devices} does not divide the heads of this model. "
            f"The sizes that do are {', '.join(map(str, sizes))}."
        )

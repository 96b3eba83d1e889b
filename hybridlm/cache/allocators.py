"""Free lists for pages and slots. Neither is ever cleaned: whoever takes one writes it before reading it."""

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.int32]
type Keys = NDArray[np.int64]
"""Tokens as the cache knows them: the id for text, and a negative number for a token of an image."""

ZERO_SLOT = 0
"""The state before any token. Always readable, never written, never allocated."""


class PageAllocator:
    """A stack of free pages. A page holds the keys and values of one token."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_free = capacity
        self._stack = np.arange(capacity - 1, -1, -1, dtype=np.int32)

    def take(self, count: int) -> Ints:
        assert count <= self.num_free
        self.num_free -= count
        return self._stack[self.num_free : self.num_free + count][::-1].copy()

    def release(self, pages: Ints) -> None:
        self._stack[self.num_free : self.num_free + len(pages)] = pages[::-1]
        self.num_free += len(pages)


class SlotAllocator:
    """Reference-counted state slots, numbered from 1.

    A running sequence holds one reference and a cached snapshot holds one, so one slot for each of them is always
    enough, however they share.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._references = [0] * (capacity + 1)
        self._free = list(range(capacity, 0, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def references(self, slot: int) -> int:
        return self._references[slot]

    def retain(self, slot: int) -> None:
        if slot != ZERO_SLOT:
            self._references[slot] += 1

    def release(self, slot: int) -> None:
        if slot != ZERO_SLOT:
            self._references[slot] -= 1
            if self._references[slot] == 0:
                self._free.append(slot)

    def for_writing(self, slot: int, holders: int) -> int:
        """Copy on write: where `holders` of `slot` put their next state. Their references move there."""
        if self._references[slot] == holders:
            return slot
        if slot != ZERO_SLOT:
            self._references[slot] -= holders
        fresh = self._free.pop()
        self._references[fresh] = holders
        return fresh

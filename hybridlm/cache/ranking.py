"""A set that gives up its lowest item in logarithmic time, so eviction does not slow down as the cache grows."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any


class Ranking[Item]:
    """Among equal keys, the item that was set first is lowest."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[Any, int, Item]] = {}
        self._heap: list[tuple[Any, int, Item]] = []  # also holds outdated entries
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

    def __iter__(self) -> Iterator[Item]:
        return iter(self._entries)

    def set(self, item: Item, key: Any) -> None:
        self._entries[item] = (key, next(self._order), item)
        heapq.heappush(self._heap, self._entries[item])
        if len(self._heap) > 2 * len(self._entries) + 32:
            self._heap = sorted(self._entries.values())

    def discard(self, item: Item) -> None:
        self._entries.pop(item, None)

    def pop(
        self, is_special: Callable[[Item], bool] = lambda _: False, standing: Callable[[Item], Any] = lambda _: 0
    ) -> tuple[Item, Any]:
        """Remove the item that is lowest by `standing` and then by key, and return it with its key.

        `standing` is for what changes too often to be kept in the key. It must agree with the keys, except for a few
        special items.
        """
        seen = []
        while self._heap:
            entry = heapq.heappop(self._heap)
            if self._entries.get(entry[2]) is entry:
                seen.append(entry)
                if not is_special(entry[2]):
                    break
        lowest = min(seen, key=lambda entry: (standing(entry[2]), entry))
        for entry in seen:
            if entry is not lowest:
                heapq.heappush(self._heap, entry)
        del self._entries[lowest[2]]
        return lowest[2], lowest[0]

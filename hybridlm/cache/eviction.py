"""The order in which states are evicted: by the tokens that each is expected to save, against its time unused."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from hybridlm.cache.label import Reason

if TYPE_CHECKING:
    from hybridlm.cache.prefix_cache import Node

_PERIODIC_CHANCE = 0.1
_ANSWER_MEMORY = 0.99


class Ranking[Item]:
    """A set that gives up its lowest item in logarithmic time, so eviction does not slow down as the cache grows.

    Among equal keys, the item that was set first is lowest.
    """

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[Any, int, Item]] = {}
        self._heap: list[tuple[Any, int, Item]] = []  # also holds outdated entries
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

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


class HitChances:
    def __init__(self) -> None:
        # Whether answers are ever extended depends on the template and the traffic, so it is learned.
        self._answers = 0.0
        self._extended_answers = 0.0

    def count_answer(self) -> None:
        self._answers = self._answers * _ANSWER_MEMORY + 1
        self._extended_answers *= _ANSWER_MEMORY

    def count_extended_answer(self) -> None:
        self._extended_answers += 1

    def of(self, node: Node) -> float:
        """The chance of a hit on the node's state, relative to a boundary's."""
        if node.label.marked or node.label.reason > Reason.ANSWER:
            return 1
        if node.label.reason is Reason.ANSWER:
            return min(1, (self._extended_answers + 0.5) / (self._answers + 1))
        return _PERIODIC_CHANCE


def tokens_saved(node: Node) -> int:
    """By a hit here, over a hit on the nearest state above that is likely to stay."""
    is_periodic = node.label.reason is Reason.PERIODIC and not node.label.marked
    above = node.parent
    while above is not None and above.parent is not None:
        label = above.label
        lasting = (label.marked or (label.reason > Reason.PERIODIC and not label.superseded)) and above.has_state
        if lasting or (is_periodic and label.reason):
            return node.end - above.end
        above = above.parent
    return node.end


class StateRanking:
    """The states of one tier, in the order of eviction.

    This is GreedyDual-Size (Cao and Irani, 1997). When used, a state is given the priority of the last victim plus the
    tokens that it is expected to save per byte. So a valuable state outlasts more evictions than a cheap one, but not
    for ever.
    """

    def __init__(self, chances: HitChances, size_in_bytes: Callable[[int], int]) -> None:
        """`size_in_bytes` gives what a state takes on this tier, from the tokens that it saves."""
        self.nodes: Ranking[Node] = Ranking()
        self._chances = chances
        self._size_in_bytes = size_in_bytes
        self._floor = 0.0

    def use(self, node: Node) -> None:
        if node.label.superseded and not node.label.marked:
            self.nodes.set(node, (False, 0.0))
        else:
            saved = tokens_saved(node)
            gain = self._chances.of(node) * saved / self._size_in_bytes(saved)
            self.nodes.set(node, (node.label.marked, self._floor + gain))

    def pop(self, in_use: Collection[Node] = ()) -> Node:
        """Last to go is what a queued sequence needs, before that what is marked, and before that `in_use`."""

        def is_special(node: Node) -> bool:
            return bool(_needed(node)) or node in in_use

        node, (_, priority) = self.nodes.pop(is_special, lambda n: (_needed(n), n.label.marked, n in in_use))
        self._floor = max(self._floor, priority)
        return node


def _needed(node: Node) -> int:
    """The tokens that the state spares a queued sequence, or one that has a seat and has yet to load it."""
    is_awaited = node.waiting or (node.pins and node.host.state is not None and not node.written)
    return tokens_saved(node) if is_awaited and not node.label.superseded else 0

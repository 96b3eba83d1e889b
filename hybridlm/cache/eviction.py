"""The order in which states are evicted: by the tokens that each is expected to save, against its time unused."""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from hybridlm.cache.radix_tree import Node, Reason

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
        if node.marked or node.reason > Reason.ANSWER:
            return 1
        if node.reason is Reason.ANSWER:
            return min(1, (self._extended_answers + 0.5) / (self._answers + 1))
        return _PERIODIC_CHANCE


def tokens_saved(node: Node) -> int:
    """By a hit here, over a hit on the nearest state above that is likely to stay."""
    is_periodic = node.reason is Reason.PERIODIC and not node.marked
    above = node.parent
    while above is not None and above.parent is not None:
        lasting = above.has_state and (above.marked or (above.reason > Reason.PERIODIC and not above.superseded))
        if lasting or (is_periodic and above.reason):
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
        if node.superseded and not node.marked:
            self.nodes.set(node, (False, 0.0))
        else:
            saved = tokens_saved(node)
            gain = self._chances.of(node) * saved / self._size_in_bytes(saved)
            self.nodes.set(node, (node.marked, self._floor + gain))

    def pop(self, in_use: Collection[Node] = ()) -> Node:
        """Last to go is what a queued sequence needs, before that what is marked, and before that `in_use`."""

        def is_special(node: Node) -> bool:
            return bool(_needed(node)) or node in in_use

        node, (_, priority) = self.nodes.pop(is_special, lambda node: (_needed(node), node.marked, node in in_use))
        self._floor = max(self._floor, priority)
        return node


def _needed(node: Node) -> int:
    """The tokens that the state spares a queued sequence, or one that has a seat and has yet to load it."""
    is_awaited = node.waiting or (node.pins and node.host_state is not None and not node.written)
    return tokens_saved(node) if is_awaited and not node.superseded else 0


def supersede(boundary: Node, tokens: list[int]) -> list[Node]:
    """A request for `tokens` has left a state at its boundary. Flag the states that it outdates, and return them.

    A new chat turn leaves the previous prompt just after that prompt's boundary, and outdates all that lies beyond it:
    the answer, and any tool loop. A step of a tool loop runs through the whole previous prompt. It outdates the step
    before it, but not the boundary from before the loop, to which the next user message will return.
    """
    path = boundary.path()
    earlier = [node for node in path[:-1] if node.reason is Reason.BOUNDARY][-2:]
    since = boundary.path(after=earlier[-1].end if earlier else 0)[:-1]
    passed = [node for node in since if node.reason is Reason.ANSWER]
    abandoned = []

    def runs_through(node: Node) -> bool:
        return tokens[node.end : node.end + len(node.prompt_tail)] == node.prompt_tail

    def is_fork(node: Node) -> bool:
        """Other requests carry on from it too, each in its own way."""
        return node.successor is not None or node.users > boundary.users

    if earlier and not runs_through(previous := earlier[-1]):
        # Where the turn leaves the previous prompt has a state if the boundary's was gone by then.
        passed += [previous, *[node for node in since if len(node.children) > 1][:1]]
        if not is_fork(previous):
            current = {*path, *boundary.descendants()}
            abandoned = [node for node in previous.descendants() if node not in current]
    elif len(earlier) == 2 and runs_through(earlier[0]):
        passed.append(earlier[1])

    for node in passed:
        if node.successor is not boundary:
            node.superseded, node.successor = not is_fork(node), node.successor or boundary
    for node in abandoned:
        node.superseded = True
    return passed + abandoned

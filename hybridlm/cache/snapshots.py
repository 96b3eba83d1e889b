"""Which positions hold a snapshot, under a fixed number of snapshot slots."""

from collections.abc import Collection

from hybridlm.cache.allocators import SlotAllocator
from hybridlm.cache.radix_tree import Node


class Snapshots:
    def __init__(self, slots: SlotAllocator, capacity: int) -> None:
        self.capacity = capacity
        self._slots = slots
        self._nodes: dict[Node, None] = {}
        self._clock = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def touch(self, node: Node) -> None:
        self._clock += 1
        node.last_used = self._clock

    def make_room(self, candidates: Collection[Node], limit: int) -> set[Node]:
        """Choose up to `limit` candidates that are worth a slot, and drop the snapshots that they displace."""
        for node in candidates:
            self.touch(node)
        chosen = sorted(candidates, key=_worth, reverse=True)[:limit]
        if len(self._nodes) + len(chosen) <= self.capacity:
            return set(chosen)
        losers = sorted([*self._nodes, *chosen], key=_worth, reverse=True)[self.capacity :]
        for node in losers:
            self.drop(node)
        return set(chosen).difference(losers)

    def keep(self, node: Node, slot: int) -> None:
        """Hold `slot`, which has the state at the node's end. Call `make_room` first."""
        assert node.snapshot is None and len(self._nodes) < self.capacity
        self._slots.retain(slot)
        node.snapshot = slot
        self._nodes[node] = None

    def drop(self, node: Node) -> None:
        if node.snapshot is not None:
            self._slots.release(node.snapshot)
            node.snapshot = None
            del self._nodes[node]


def _worth(node: Node) -> tuple[int, bool, int]:
    """First what saves a queued sequence the most tokens, then what was asked for, then what was used last."""
    return node.end if node.waiting else 0, node.marked, node.last_used

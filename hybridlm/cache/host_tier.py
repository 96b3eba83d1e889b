"""States that the device had no room for, and the pages that they need, under one budget of bytes.

Pages are here only for the sake of a state at or below them, and go with the last such state.
"""

from typing import NamedTuple

import numpy as np

from hybridlm.cache.eviction import HitChances, StateRanking
from hybridlm.cache.radix_tree import Forest, Node
from hybridlm.cache.transfers import Block, Offload, Transfer, new_extents, placements


class HostBudget(NamedTuple):
    capacity: int = 0
    page_bytes: int = 1
    slot_bytes: int = 1

    def prefix_bytes(self, tokens: int) -> int:
        return self.slot_bytes + tokens * self.page_bytes


class HostTier:
    def __init__(self, budget: HostBudget, forest: Forest, chances: HitChances, transfers: list[Transfer]) -> None:
        self.budget = budget
        self.bytes_used = 0
        self._forest = forest
        self._transfers = transfers
        self._ranking = StateRanking(chances, budget.prefix_bytes)

    def rerank(self, node: Node) -> None:
        if node.host_state is not None:
            self._ranking.use(node)

    def take_state(self, node: Node, filled: Block | None = None) -> None:
        """The node's snapshot is about to leave the device, or its state is given and finds no slot there."""
        if node.host_state is not None or self.budget.prefix_bytes(node.end) > self.budget.capacity:
            return
        node.host_state = filled or Block("slot", 1)
        if filled is None:
            self._transfers.append(Offload(node.host_state, np.array([node.snapshot], np.int32)))
        for above in node.path():
            above.host_states += 1
        self._ranking.use(node)
        self._spend(self.budget.slot_bytes)

    def take_pages(self, node: Node) -> None:
        """The node's pages are about to leave the device."""
        assert node.pages is not None
        if node.host_states and node.host_pages is None:
            node.host_pages = new_extents(len(node.pages))
            self._transfers += [Offload(*placement) for placement in placements(node.host_pages, node.pages)]
            self._spend(len(node.pages) * self.budget.page_bytes)

    def drop(self, node: Node) -> None:
        if node.host_state is None:
            return
        node.host_state.references, node.host_state = 0, None
        self.bytes_used -= self.budget.slot_bytes
        self._ranking.nodes.discard(node)
        for above in node.path():
            above.host_states -= 1
            if not above.host_states and above.host_pages is not None:
                for block, _, _ in above.host_pages:
                    block.references -= 1
                    self.bytes_used -= 0 if block.references else block.size * self.budget.page_bytes
                above.host_pages = None
        self._forest.prune(node)

    def _spend(self, size: int) -> None:
        self.bytes_used += size
        while self.bytes_used > self.budget.capacity:
            self.drop(self._ranking.pop())

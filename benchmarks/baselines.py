"""Simpler cache policies, to be run in the real scheduler beside ours."""

from collections.abc import Collection

from hybridlm.cache import Node, Reason
from hybridlm.cache.eviction import HitChances, StateRanking
from hybridlm.scheduler import Seat
from hybridlm.scheduler.placement import Placement


class LeastRecentlyUsed(StateRanking):
    """A state moves to the back when it is taken or hit, and the front one goes."""

    def __init__(self) -> None:
        super().__init__(HitChances(), lambda _: 1)

    def use(self, node: Node) -> None:
        self.nodes.set(node, 0)

    def pop(self, in_use: Collection[Node] = ()) -> Node:
        return self.nodes.pop()[0]


class OurPlaces(Placement):
    """Our snapshots, without the judgement of which are outdated or still of use, which plain LRU lacks."""

    def _review(self, boundary: Node, tokens: list[int]) -> list[Node]:
        return []


class Grid(Placement):
    """A snapshot at each multiple of the interval and nowhere else."""

    def wants_snapshot(self, node: Node, branches: list[list[Seat]], last_checkpoint: int) -> bool:
        return self._is_periodic(node.end)

    def _hand_over(self, seat: Seat, reason: Reason | None, stays_queued: bool) -> list[Node]:
        return []

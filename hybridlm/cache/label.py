"""What a position means to the requests that reach it. Sharing, snapshots and eviction are decided from this."""

from enum import IntEnum


class Reason(IntEnum):
    """Why the engine wanted a state at a position, a marker aside. Of several reasons, the highest stands."""

    NONE = 0
    PERIODIC = 1
    ANSWER = 2
    FORK = 3
    BOUNDARY = 4


class Label:
    """It describes a node's end, so it stays with the lower half when the node is split."""

    def __init__(self) -> None:
        self.marked = False  # a prompt asked for a checkpoint here
        self.reason = Reason.NONE
        self.shared_early = False  # exempt from MIN_SHARED_TOKENS
        self.prompt_tail: list[int] = []  # at a boundary, the rest of the latest prompt that had it
        self.successor: Label | None = None  # where the first request that carried on from here left its boundary
        self.superseded = False

    def mark(self) -> None:
        self.marked = True

    def share_early(self) -> None:
        self.shared_early = True

    def add_reason(self, reason: Reason) -> None:
        self.reason = max(self.reason, reason)

    def make_boundary(self, prompt_tail: list[int]) -> None:
        self.reason, self.shared_early, self.prompt_tail = Reason.BOUNDARY, True, prompt_tail

    def supersede(self) -> None:
        """No request is expected to come back here."""
        self.superseded = True

    def revive(self) -> None:
        self.superseded = False

    def pass_on(self, boundary: "Label", *, is_fork: bool) -> None:
        """A request has carried on from here to `boundary`. That supersedes this position, unless it is a fork."""
        if self.successor is not boundary:
            self.superseded, self.successor = not is_fork, self.successor or boundary

    def restore(self, marked: bool, reason: Reason, superseded: bool, prompt_tail: list[int]) -> None:
        """Merge in what a saved cache says of this position."""
        self.marked, self.reason = self.marked or marked, max(self.reason, reason)
        self.superseded, self.prompt_tail = superseded, prompt_tail

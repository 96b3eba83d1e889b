"""A radix tree over tokens. It holds cached prefixes and the prompts still to be computed alike."""

from collections.abc import Hashable, Iterator
from enum import IntEnum

import numpy as np

from hybridlm.cache.allocators import Ints, Keys
from hybridlm.cache.transfers import Block, Extent, split_extents

MIN_SHARED_TOKENS = 32
"""Unmarked prompts share a state from this depth on.

Prompts that share a state are scanned one after the other, so the few tokens that open every chat should not tie a
whole batch together.
"""


class Reason(IntEnum):
    """Why the engine wanted a state at a position, a marker aside. Of several reasons, the highest stands."""

    NONE = 0
    PERIODIC = 1
    ANSWER = 2
    FORK = 3
    BOUNDARY = 4


class Node:
    """A run of tokens, and the position `end` that follows it.

    On each tier its pages are all there or all missing. It has pages on the device only if its parent does. Above a
    state on the host, every node has pages on one tier or the other.
    """

    def __init__(self, parent: "Node | None", tokens: Keys, *, stateless: bool = False) -> None:
        self.parent = parent
        self.stateless: bool = parent.stateless if parent else stateless  # its pages are all that a hit needs
        self.root: Node = parent.root if parent else self
        self.tokens = tokens
        self.end: int = (parent.end if parent else 0) + len(tokens)
        self.children: dict[int, Node] = {}
        self.users = 0  # sequences, waiting or running, whose path includes this node
        self.pins = 0  # the running ones among them
        self.reservations = 0  # running sequences whose last stable boundary is `end`

        self.pages: Ints | None = None
        self.children_with_pages = 0
        self.written = False  # work that fills the pages has been planned
        self.verified = False  # a sequence that read the pages got finite logits
        self.snapshot: int | None = None  # the slot that holds the state at `end`
        self.host_pages: list[Extent] | None = None
        self.host_state: Block | None = None
        self.host_states = 0  # here and below

        self.marked = False  # a prompt asked for a checkpoint at `end`
        self.reason = Reason.NONE
        self.shared_early = False  # exempt from MIN_SHARED_TOKENS
        self.prompt_tail: list[int] = []  # at a boundary, the rest of the latest prompt that had it
        self.successor: Node | None = None  # where the first request that carried on from here left its boundary
        self.superseded = False
        self.last_used = 0

    @property
    def waiting(self) -> int:
        return self.users - self.pins

    @property
    def shareable(self) -> bool:
        """Whether sequences that pass through this node compute it together."""
        return self.end >= MIN_SHARED_TOKENS or self.marked or self.shared_early or self.stateless

    @property
    def has_state(self) -> bool:
        return self.snapshot is not None or self.host_state is not None

    @property
    def resumes_from_host(self) -> bool:
        """Whether a load from the host can take a sequence to `end`."""
        if self.stateless:
            return self.host_pages is not None and not self.written
        return self.host_state is not None

    def set_pages(self, pages: Ints | None) -> None:
        assert self.parent is not None
        self.parent.children_with_pages += (pages is not None) - (self.pages is not None)
        self.pages, self.written, self.verified = pages, False, False

    def path(self, after: int = 0) -> list["Node"]:
        """The nodes that end after the given position, from the top down to this one."""
        nodes = []
        node = self
        while node.parent is not None and node.end > after:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def descendants(self) -> Iterator["Node"]:
        """This node and all below it, parents before children."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())

    def split(self, length: int) -> "Node":
        """Move the first `length` tokens to a new parent and return it. This node keeps its `end`."""
        assert self.parent is not None and 0 < length < len(self.tokens)
        head = Node(self.parent, self.tokens[:length].copy())
        head.users, head.pins, head.host_states = self.users, self.pins, self.host_states
        head.written, head.verified = self.written, self.verified
        if self.pages is not None:
            head.pages, self.pages, head.children_with_pages = self.pages[:length].copy(), self.pages[length:], 1
        if self.host_pages is not None:
            head.host_pages, self.host_pages = split_extents(self.host_pages, length)
        self.parent.children[int(head.tokens[0])] = head
        self.parent, self.tokens = head, self.tokens[length:]
        head.children[int(self.tokens[0])] = self
        return head

    def extend(self, tokens: Keys) -> "Node":
        """The node that ends `tokens` after this one, splitting and adding nodes as needed."""
        node = self
        while len(tokens):
            child = node.children.get(int(tokens[0]))
            if child is None:
                child = node.children[int(tokens[0])] = Node(node, tokens.copy())
            else:
                common = _common_length(child.tokens, tokens)
                if common < len(child.tokens):
                    child = child.split(common)
            node, tokens = child, tokens[len(child.tokens) :]
        return node


class Forest:
    """One tree per key: a cache salt, None, or a sequence that shares with nobody."""

    def __init__(self, *, stateless: bool = False) -> None:
        self._stateless = stateless
        self.roots: dict[Hashable, Node] = {}
        self._keys: dict[Node, Hashable] = {}

    def __contains__(self, node: Node) -> bool:
        """False in a tree that `clear` has cut loose, which no later sequence can find."""
        return node.root in self._keys

    def root(self, key: Hashable) -> Node:
        if key not in self.roots:
            self.roots[key] = Node(None, np.empty(0, np.int64), stateless=self._stateless)
            self._keys[self.roots[key]] = key
        return self.roots[key]

    def clear(self) -> None:
        self.roots.clear()
        self._keys.clear()

    def prune(self, node: Node) -> None:
        """Remove `node` and its ancestors for as long as nothing needs them."""
        while not (node.users or node.children or node.host_states) and node.pages is None:
            if node.parent is None:
                if node in self._keys:
                    del self.roots[self._keys.pop(node)]
                return
            if node.parent.children.get(int(node.tokens[0])) is not node:
                return  # pruned already, along with its last child
            del node.parent.children[int(node.tokens[0])]
            node = node.parent


def _common_length(first: Keys, second: Keys) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

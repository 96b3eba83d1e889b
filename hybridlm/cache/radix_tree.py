"""A radix tree over tokens. It holds cached prefixes and the prompts still to be computed alike."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from hybridlm.cache.allocators import Ints

MIN_SHARED_TOKENS = 32
"""Unmarked prompts share a state from this depth on.

Prompts that share a state are scanned one after the other, so the few tokens that open every chat should not tie a
whole batch together.
"""


class Node:
    """A run of tokens, and the position `end` that follows it.

    Pages are all there or all missing, and a node has pages only if its parent does.
    """

    __slots__ = (
        "children",
        "end",
        "last_used",
        "marked",
        "pages",
        "parent",
        "pins",
        "root",
        "shared_early",
        "snapshot",
        "tokens",
        "users",
        "verified",
        "written",
    )

    def __init__(self, parent: "Node | None", tokens: Ints) -> None:
        self.parent = parent
        self.root: Node = parent.root if parent else self
        self.tokens = tokens
        self.end: int = (parent.end if parent else 0) + len(tokens)
        self.children: dict[int, Node] = {}
        self.pages: Ints | None = None
        self.written = False  # a step that fills the pages has been planned
        self.verified = False  # a sequence that read the pages got finite logits
        self.snapshot: int | None = None  # the slot that holds the state at `end`
        self.last_used = 0
        self.marked = False  # a prompt asked for a checkpoint at `end`
        self.shared_early = False  # exempt from MIN_SHARED_TOKENS
        self.users = 0  # sequences, waiting or running, whose path includes this node
        self.pins = 0  # the running ones among them

    @classmethod
    def new_root(cls) -> Self:
        return cls(None, np.empty(0, np.int32))

    @property
    def waiting(self) -> int:
        return self.users - self.pins

    @property
    def shareable(self) -> bool:
        """Whether sequences that pass through this node compute it together."""
        return self.end >= MIN_SHARED_TOKENS or self.marked or self.shared_early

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
        head.written, head.verified, head.users, head.pins = self.written, self.verified, self.users, self.pins
        if self.pages is not None:
            head.pages, self.pages = self.pages[:length].copy(), self.pages[length:]
        self.parent.children[int(head.tokens[0])] = head
        self.parent, self.tokens = head, self.tokens[length:]
        head.children[int(self.tokens[0])] = self
        return head

    def extend(self, tokens: Ints) -> "Node":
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


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

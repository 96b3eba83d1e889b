"""The life of a prefix: registered when queued, pinned while it runs, cached afterwards, evicted when space is short.

Steps run on the device in the order in which they were planned. So what one step is going to write counts as there
for every later step, and what is released may be handed out again at once.
"""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from hybridlm.cache.allocators import Ints, PageAllocator, SlotAllocator
from hybridlm.cache.radix_tree import Node
from hybridlm.cache.snapshots import Snapshots


class PrefixCache:
    def __init__(self, *, num_pages: int, num_running_slots: int, num_snapshot_slots: int) -> None:
        self.pages = PageAllocator(num_pages)
        self.slots = SlotAllocator(num_running_slots + num_snapshot_slots)
        self.snapshots = Snapshots(self.slots, num_snapshot_slots)
        self._roots: dict[str | None, Node] = {}
        self._salts: dict[Node, str | None] = {}
        # The unpinned nodes with pages, next victim first. A node always comes after its children.
        self._evictable: OrderedDict[Node, None] = OrderedDict()
        self._num_pinned_pages = 0

    @property
    def num_available_pages(self) -> int:
        """Free pages, and those that eviction would free."""
        return self.pages.capacity - self._num_pinned_pages

    def is_cached(self, node: Node) -> bool:
        """False in a private tree, and in one that a reset has cut loose: no later sequence can find those."""
        return node.root in self._salts

    def register(self, tokens: Ints, checkpoints: Iterable[int], salt: str | None, *, private: bool) -> Node:
        """Add the path of a queued sequence and return its last node. `checkpoints` ascend."""
        node = Node.new_root()
        if not private:
            node = self._roots.setdefault(salt, node)
            self._salts[node] = salt
            for position in checkpoints:
                node = node.extend(tokens[node.end : position])
                node.marked = True
        leaf = node.extend(tokens[node.end :])
        leaf.root.users += 1
        for node in reversed(leaf.path()):
            node.users += 1
            if node.pages is not None and not node.pins:
                self._queue_for_eviction(node)
        return leaf

    def unregister(self, leaf: Node) -> None:
        for node in (leaf.root, *leaf.path()):
            node.users -= 1
        self._prune(leaf)

    def pages_to_pin(self, leaf: Node) -> int:
        """By how much `pin` would lower the available pages."""
        return sum(len(node.tokens) for node in leaf.path() if not node.pins)

    def pin(self, leaf: Node) -> Ints:
        """Give a path pages where it has none, shield it from eviction, and return the page of every token."""
        path = leaf.path()
        for node in path:
            node.pins += 1
            if node.pins == 1 and node.pages is not None:
                del self._evictable[node]
                self._num_pinned_pages += len(node.tokens)
        pages = [np.empty(0, np.int32)]
        for node in path:
            if node.pages is None:
                node.pages = self.take_pages(len(node.tokens))
            pages.append(node.pages)
        return np.concatenate(pages)

    def unpin(self, leaf: Node) -> None:
        for node in reversed(leaf.path()):
            node.pins -= 1
            if node.pins:
                continue
            self._num_pinned_pages -= len(node.tokens)
            if not (node.written and self.is_cached(node)):
                self._empty(node)
                continue
            self._queue_for_eviction(node)
            if node.snapshot is None and not node.children:
                # Such pages give no hit, so they must not push out pages that do.
                self._evictable.move_to_end(node, last=False)

    def take_pages(self, count: int) -> Ints:
        """Pages that count as pinned until they are released. At most `num_available_pages`."""
        while self.pages.num_free < count:
            victim = next(iter(self._evictable))
            self._empty(victim)
            self._prune(victim)
        self._num_pinned_pages += count
        return self.pages.take(count)

    def release_pages(self, pages: Ints) -> None:
        self._num_pinned_pages -= len(pages)
        self.pages.release(pages)

    def purge(self, top: Node) -> None:
        """Drop the pages and snapshots of the unpinned nodes from `top` down."""
        for node in reversed(list(top.descendants())):
            if not node.pins:
                self._empty(node)
                self._prune(node)

    def reset(self) -> None:
        """Forget every prefix. Running sequences keep their pages, where nobody else can find them."""
        for root in list(self._salts):
            for node in root.descendants():
                self.snapshots.drop(node)
            self.purge(root)
        self._roots.clear()
        self._salts.clear()

    def _queue_for_eviction(self, node: Node) -> None:
        self._evictable[node] = None
        self._evictable.move_to_end(node)

    def _empty(self, node: Node) -> None:
        self.snapshots.drop(node)
        self._evictable.pop(node, None)
        if node.pages is not None:
            self.pages.release(node.pages)
        node.pages, node.written, node.verified = None, False, False

    def _prune(self, node: Node) -> None:
        """Remove `node` and its ancestors for as long as nothing needs them."""
        while not node.users and not node.children and node.pages is None:
            if node.parent is None:
                if node in self._salts:
                    del self._roots[self._salts.pop(node)]
                return
            if node.parent.children.get(int(node.tokens[0])) is not node:
                return  # pruned already, along with its last child
            del node.parent.children[int(node.tokens[0])]
            node = node.parent

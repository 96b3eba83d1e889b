"""Which rows of the device's embedding pool hold which image."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hybridlm.cache.allocators import Ints, PageAllocator


@dataclass(eq=False, slots=True)
class Embedding:
    """One row for each token of an image."""

    key: Hashable
    rows: Ints
    holders: int = 0
    encoded: bool = False
    """Work that fills the rows has been planned."""


class EmbeddingCache:
    """An embedding stays while a prefill holds it, and afterwards until its rows are needed, oldest first."""

    def __init__(self, num_rows: int) -> None:
        self.rows = PageAllocator(num_rows)
        self._known: dict[Hashable, Embedding] = {}
        self._idle: OrderedDict[Embedding, None] = OrderedDict()
        self._num_held_rows = 0

    def has_room(self, sizes: Mapping[Hashable, int]) -> bool:
        """For the images with these keys and numbers of tokens."""
        needed = sum(size for key, size in sizes.items() if not (key in self._known and self._known[key].holders))
        return self._num_held_rows + needed <= self.rows.capacity

    def hold(self, sizes: Mapping[Hashable, int]) -> dict[Hashable, Embedding]:
        """Given `has_room`. Those that are there already come first, so that the others do not evict them."""
        held = {}
        for key in sorted(sizes, key=lambda key: key not in self._known):
            if key not in self._known:
                while self.rows.num_free < sizes[key]:
                    self._drop(next(iter(self._idle)))
                self._known[key] = Embedding(key, self.rows.take(sizes[key]))
            embedding = held[key] = self._known[key]
            if not embedding.holders:
                self._idle.pop(embedding, None)
                self._num_held_rows += len(embedding.rows)
            embedding.holders += 1
        return held

    def release(self, embedding: Embedding, *, keep: bool) -> None:
        embedding.holders -= 1
        if embedding.holders:
            return
        self._num_held_rows -= len(embedding.rows)
        if keep and embedding.encoded and self._known.get(embedding.key) is embedding:
            self._idle[embedding] = None
        else:
            self._drop(embedding)

    def reset(self) -> None:
        """Forget every image. Holders keep their rows, where nobody else can find them."""
        for embedding in list(self._idle):
            self._drop(embedding)
        self._known.clear()

    def _drop(self, embedding: Embedding) -> None:
        self._idle.pop(embedding, None)
        if self._known.get(embedding.key) is embedding:
            del self._known[embedding.key]
        self.rows.release(embedding.rows)

"""Takes the cache apart into entries, one per state, and puts entries back. The arrays travel in blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hybridlm.cache.allocators import Keys
from hybridlm.cache.label import Reason
from hybridlm.cache.prefix_cache import Node, PrefixCache
from hybridlm.cache.transfers import Block, Extent, Offload, new_extents, placements


class SavedLabel(NamedTuple):
    """What the cache knows of a state, besides its tokens."""

    salt: str | None
    marked: bool
    reason: Reason
    superseded: bool
    prompt_tail: list[int]


class Entry(NamedTuple):
    """A state, and the pages before it that no earlier entry holds."""

    label: SavedLabel
    parent: int
    """The earlier entry that holds the page before `start`, or -1."""
    start: int
    tokens: Keys
    """From `start` to the state."""
    pages: list[Extent]
    state: Block


def take_apart(cache: PrefixCache) -> Iterator[Entry]:
    """The states of both tiers, least recently used first. An entry's blocks are filled by the queued transfers."""
    salts = {root: key for key, root in cache.forest.roots.items() if key is None or isinstance(key, str)}
    nodes = [node for root in salts for node in root.descendants() if _is_saved(cache, node)]
    holders: dict[Node, int] = {}
    for index, node in enumerate(sorted(nodes, key=lambda node: node.last_used)):
        path = node.path()
        known = [above for above in path if above in holders]
        tokens, pages = [np.empty(0, np.int64)], []
        for above in path[len(known) :]:
            holders[above] = index
            tokens.append(above.tokens)
            if above.host.extents is not None:
                pages += above.host.extents
            elif above.pages is not None:
                pages += (extents := new_extents(len(above.pages)))
                cache.transfers += [Offload(*placement) for placement in placements(extents, above.pages)]
        state = Block("slot", 1, {}) if cache.stateless else node.host.state
        if state is None:
            state = Block("slot", 1)
            cache.transfers.append(Offload(state, np.array([node.snapshot], np.int32)))
        label = node.label
        saved = SavedLabel(salts[node.root], label.marked, label.reason, label.superseded, label.prompt_tail)
        parent, start = (holders[known[-1]], known[-1].end) if known else (-1, 0)
        yield Entry(saved, parent, start, np.concatenate(tokens), pages, state)


def _is_saved(cache: PrefixCache, node: Node) -> bool:
    """Without states, the entries are the marks and the ends of what is cached, which hold all that is above them."""
    if not cache.stateless:
        return node.has_state

    def is_cached(node: Node) -> bool:
        return node.written or node.host.extents is not None

    return is_cached(node) and (node.label.marked or not any(map(is_cached, node.children.values())))


def put_back(
    cache: PrefixCache, label: SavedLabel, tokens: Keys, state: Block, pages_between: Callable[[int, int], list[Extent]]
) -> bool:
    """Add the state after `tokens`, evicting as needed. False if the device has no room for its pages.

    `pages_between` is asked only for the pages that neither tier has. With no state to restore, as many pages as
    have room are added.
    """
    if cache.stateless and len(tokens) > (room := cache.num_available_pages):
        if room:
            put_back(cache, label, tokens[:room], state, pages_between)
        return False
    node = cache.forest.root(label.salt).extend(tokens)
    cache.register(node)
    if cache.pages_to_pin(node) > cache.num_available_pages:
        cache.unregister(node)
        return False
    cache.pin(node)
    for part in node.path():
        if not part.written and part.pages is not None:
            cache.install_pages(part, part.host.extents or pages_between(part.end - len(part.tokens), part.end))
    cache.unpin(node)
    cache.unregister(node)

    node.label.restore(label.marked, label.reason, label.superseded, label.prompt_tail)
    if cache.stateless:
        cache.rerank([node])
    elif node.snapshot is None and cache.admit([node], in_use=[] if node.label.superseded else [node]):
        cache.install_state(state, cache.keep_in_new_slot(node))
    elif node.snapshot is None:
        cache.host.take_state(node, state)
    return True

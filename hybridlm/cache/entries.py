"""Takes the cache apart into entries, one per state, and puts entries back. The arrays travel in blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridlm.cache.allocators import Ints
from hybridlm.cache.prefix_cache import PrefixCache
from hybridlm.cache.radix_tree import Node, Reason
from hybridlm.cache.transfers import Block, Extent, Install, Offload, new_extents, placements, split_extents


class Entry(NamedTuple):
    """A state, and the pages before it that no earlier entry holds."""

    salt: str | None
    parent: int
    """The earlier entry that holds the pages before `start`, or -1."""
    start: int
    tokens: Ints
    """From `start` to the state."""
    marked: bool
    reason: Reason
    superseded: bool
    pages: list[Extent]
    state: Block


def take_apart(cache: PrefixCache) -> Iterator[Entry]:
    """The states of both tiers. An entry's blocks are filled by the queued transfers.

    The least recently used come first, but a prefix before its extensions, so that it loads where they do not fit.
    """
    salts = {root: key for key, root in cache.forest.roots.items() if key is None or isinstance(key, str)}
    ends = sorted((node for root in salts for node in root.descendants() if node.has_state), key=lambda n: n.last_used)
    holders: dict[Node, int] = {}
    for index, node in enumerate(dict.fromkeys(node for end in ends for node in end.path() if node.has_state)):
        path = node.path()
        known = [above for above in path if above in holders]
        tokens, pages = [np.empty(0, np.int32)], []
        for above in path[len(known) :]:
            holders[above] = index
            tokens.append(above.tokens)
            if above.host_pages is not None:
                pages += above.host_pages
            elif above.pages is not None:
                pages += (extents := new_extents(len(above.pages)))
                cache.transfers += [Offload(*placement) for placement in placements(extents, above.pages)]
        state = node.host_state
        if state is None:
            state = Block("slot", 1)
            cache.transfers.append(Offload(state, np.array([node.snapshot], np.int32)))
        parent, start = (holders[known[-1]], known[-1].end) if known else (-1, 0)
        yield Entry(
            salts[node.root],
            parent,
            start,
            np.concatenate(tokens),
            node.marked,
            node.reason,
            node.superseded,
            pages,
            state,
        )


def put_back(cache: PrefixCache, entry: Entry, prefix: Ints) -> bool:
    """Add an entry that follows the tokens `prefix`, evicting as needed. False if the device has no room for it."""
    above = cache.forest.root(entry.salt).extend(prefix)
    node = above.extend(entry.tokens)
    cache.register(node)
    fits = cache.pages_to_pin(node) <= cache.num_available_pages and all(
        earlier.written or earlier.host_pages for earlier in above.path()
    )
    if not fits:
        cache.unregister(node)
        return False

    # Pinning evicts, which may cost the host pages of the prefix too.
    cache.pin(node)
    extents = entry.pages
    for part in node.path():
        if part.end > entry.start:
            own, extents = split_extents(extents, len(part.tokens))
            if not part.written and part.pages is not None:
                cache.transfers += [Install(*placement) for placement in placements(own, part.pages)]
                part.written = True
        elif not part.written:
            if part.host_pages is None:
                fits = False
                break
            cache.host.load_pages(part)
    cache.unpin(node)
    cache.unregister(node)

    if fits:
        node.marked |= entry.marked
        node.reason, node.superseded = max(node.reason, entry.reason), entry.superseded
        cache.rerank(earlier for earlier in above.path() if earlier.has_state)
        if node.snapshot is None and cache.admit([node], in_use=[node]):
            slot = cache.keep_in_new_slot(node)
            cache.transfers.append(Install(entry.state, np.array([slot], np.int32)))
        elif node.snapshot is None:
            cache.host.take_state(node, entry.state)
    return fits

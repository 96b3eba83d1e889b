"""Brings prefixes back from the host, a bounded amount per step, while the other sequences run.

What is planned here is copied to the device beside this step's forward pass, and put in the pools before the next.
"""

from hybridlm.cache import ZERO_SLOT, Node, PrefixCache
from hybridlm.scheduler.limits import Counters
from hybridlm.scheduler.sequence import Seat

LOAD_BYTES_PER_STEP = 64 << 20
"""About what PCIe carries in a short decode step, so that no pass waits for a copy."""


def state_on_host(cache: PrefixCache, seat: Seat) -> Node | None:
    """The deepest one that is ahead of a prefilling seat."""
    ahead = seat.sequence.within_reach(seat.remaining_path())
    return next((node for node in reversed(ahead) if cache.resumes_from_host(node)), None)


def plan_loads(cache: PrefixCache, counters: Counters, seats: list[Seat]) -> None:
    """Call it after the step's prefill has been planned: nothing in that step may read what is loaded here."""
    sizes, budget = cache.host.budget, LOAD_BYTES_PER_STEP
    loaded = set()
    for seat in seats:
        target = state_on_host(cache, seat)
        if target is None or target.snapshot is not None or target in loaded:
            continue
        for node in target.path(after=seat.position):
            if not node.written:
                fitting = budget // sizes.page_bytes
                if fitting <= 0:
                    return
                part = node if len(node.tokens) <= fitting else node.split(fitting)
                assert part.host.extents is not None
                cache.install_pages(part, part.host.extents)
                if cache.stateless:
                    _resume_after(part, seat, cache, counters)
                if part is not node:
                    return
                budget -= len(node.tokens) * sizes.page_bytes
        if cache.stateless:
            counters.host_loads += 1
            continue
        if budget <= 0:
            return
        budget -= sizes.slot_bytes
        counters.host_loads += 1
        counters.host_hit_tokens += target.end - seat.position
        seat.node, seat.position, seat.slot = target, target.end, cache.slots.for_writing(seat.slot, 1)
        assert target.host.state is not None
        cache.install_state(target.host.state, seat.slot)
        cache.rerank([target])
        if cache.admit([target], in_use=[target]):
            cache.keep(target, seat.slot)
        loaded.add(target)


def _resume_after(node: Node, seat: Seat, cache: PrefixCache, counters: Counters) -> None:
    """With no state to wait for, a seat follows its pages as they come, and none of them counts as a device hit."""
    counters.host_hit_tokens += node.end - seat.position
    cache.slots.release(seat.slot)
    seat.node, seat.position, seat.slot = node, node.end, ZERO_SLOT
    cache.rerank([node])

"""Carries out a plan's transfers, between the pools and pinned host memory, without waiting for them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from hybridlm.cache.transfers import PAGE_BLOCK_SIZES, Block, Install, Offload, Settle, Transfer
from hybridlm.loading.weights import size_in_bytes
from hybridlm.models.decoder import Pools
from hybridlm.parallel.split import REPLICATED, Split
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.programs import Programs

MAX_STAGED_BYTES = 256 << 20
"""A block stays in device memory until its copy ends. Beyond this much, a burst of transfers waits for the oldest."""
SETTLE = ProgramId("settle", 1)
SLOT_MOVES = ProgramId("read_slot", 1), ProgramId("write_slot", 1)
PAGE_MOVES = (
    *(ProgramId("read_pages", size) for size in PAGE_BLOCK_SIZES),
    *(ProgramId("write_pages", size) for size in PAGE_BLOCK_SIZES),
)

type Arrays = dict[str, jax.Array]


class Mover:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._prefetched: dict[Block, Arrays] = {}
        self._copying: deque[Any] = deque()

    def prefetch(self, blocks: Iterable[Block]) -> None:
        """Start the copies now, so that they run beside the forward pass and the next step's installs wait for none."""
        self._prefetched = {block: self._to_device(block) for block in blocks if block.data is not None}

    def run(self, pools: Pools, transfers: Iterable[Transfer]) -> Pools:
        for transfer in transfers:
            match transfer:
                case Settle():
                    pools = self._programs[SETTLE](pools, *np.array(transfer, np.int32))
                case Offload(block, indices) if block.references or block.awaited:
                    read = self._programs[ProgramId("read_slot" if block.kind == "slot" else "read_pages", block.size)]
                    block.data = self._bounded(self._put(read(pools, indices), "pinned_host"))
                case Install(block, indices):
                    write = ProgramId("write_slot" if block.kind == "slot" else "write_pages", block.size)
                    arrays = self._prefetched.pop(block, None) or self._bounded(self._to_device(block))
                    pools = self._programs[write](pools, indices, arrays)
        while self._copying and all(array.is_ready() for array in self._copying[0].values()):
            self._copying.popleft()
        return pools

    def pin(self, arrays: dict[str, np.ndarray]) -> Arrays:
        """A copy in pinned host memory."""
        return self._put(arrays, "pinned_host", may_alias=False)

    def whole(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A block's arrays as a single device would hold them. Other arrays pass through."""
        return self._each(Split.whole, arrays)

    def spread(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inverse of `whole`."""
        return self._each(Split.spread, arrays)

    def _each(
        self, change: Callable[[Split, np.ndarray, int], np.ndarray], arrays: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        splits, devices = self._programs.block_splits, self._programs.group.size
        return {name: change(splits.get(name, REPLICATED), array, devices) for name, array in arrays.items()}

    def _to_device(self, block: Block) -> Arrays:
        return self._put(block.data, "device")

    def _put(self, arrays: dict[str, Any], memory_kind: str, may_alias: bool | None = None) -> Arrays:
        group, splits = self._programs.group, self._programs.block_splits
        shardings = {name: group.sharding(splits[name], memory_kind) for name in arrays}
        return jax.device_put(arrays, shardings, may_alias=may_alias)

    def _bounded(self, arrays: Arrays) -> Arrays:
        self._copying.append(arrays)
        while len(self._copying) > 64 or size_in_bytes(list(self._copying)) > MAX_STAGED_BYTES:
            jax.block_until_ready(self._copying.popleft())
        return arrays

"""Carries out a plan's transfers, between the pools and pinned host memory, without waiting for them.

Until the program for a block's kind and size is compiled, one program for all blocks does the work, and that waits.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from hybridlm.cache.transfers import PAGE_BLOCK_SIZES, Block, Install, Offload, Settle, Transfer
from hybridlm.loading.weights import size_in_bytes
from hybridlm.models.decoder import Pools
from hybridlm.parallel.split import REPLICATED, Split
from hybridlm.runner.compiler import Compiler
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.packing import padded
from hybridlm.runner.pool_access import SLOT_ARRAYS
from hybridlm.runner.programs import Programs

MAX_STAGED_BYTES = 256 << 20
"""A block stays in device memory until its copy ends. Beyond this much, a burst of transfers waits for the oldest."""
SETTLE = ProgramId("settle", 1)
SLOT_MOVES = ProgramId("read_slot", 1), ProgramId("write_slot", 1)
PAGE_MOVES = (
    *(ProgramId("read_pages", size) for size in PAGE_BLOCK_SIZES),
    *(ProgramId("write_pages", size) for size in PAGE_BLOCK_SIZES),
)
EXCHANGE = ProgramId("exchange", max(PAGE_BLOCK_SIZES))

type Arrays = dict[str, jax.Array]


class Mover:
    def __init__(self, programs: Programs, compiler: Compiler) -> None:
        self._programs = programs
        self._compiler = compiler
        self._prefetched: dict[Block, Arrays] = {}
        self._copying: deque[Any] = deque()

    def prefetch(self, blocks: Iterable[Block]) -> None:
        """Start the copies now, so that they run beside the forward pass and the next step's installs wait for none."""
        self._prefetched = {
            block: self._to_device(block)
            for block in blocks
            if block.data is not None and self._compiler.is_ready(_writer(block))
        }

    def run(self, pools: Pools, transfers: Iterable[Transfer]) -> Pools:
        for transfer in transfers:
            match transfer:
                case Settle():
                    pools = self._compiler[SETTLE](pools, *np.array(transfer, np.int32))
                case Offload(block, indices) if block.references or block.awaited:
                    if self._compiler.is_ready(read := _reader(block)):
                        block.data = self._bounded(self._put(self._compiler[read](pools, indices), "pinned_host"))
                    else:
                        pools, arrays = self._exchange(pools, block, indices, {})
                        block.data = self.pin({name: np.asarray(array)[: block.size] for name, array in arrays.items()})
                case Install(block, indices):
                    if self._compiler.is_ready(write := _writer(block)):
                        staged = self._prefetched.pop(block, None) or self._bounded(self._to_device(block))
                        pools = self._compiler[write](pools, indices, staged)
                    else:
                        pools, _ = self._exchange(pools, block, indices, block.data)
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

    def _exchange(self, pools: Pools, block: Block, indices: np.ndarray, data: Arrays) -> tuple[Pools, Arrays]:
        """Write `data`, if there is any. Also returns the arrays that are now at `indices`, with padding after them."""
        program = self._compiler[EXCHANGE]
        nowhere = {"pages": padded([], EXCHANGE.size, -1), "slot": padded([], 1, -1)}
        places = nowhere | {block.kind: padded(indices, len(nowhere[block.kind]), -1)}
        given = {name: np.zeros(array.shape, array.dtype) for name, array in program.out_info[1].items()}
        for name, array in data.items():
            given[name][: block.size] = array
        # It waits, so that the device holds only one such block at a time.
        pools, arrays = jax.block_until_ready(program(pools, places if data else nowhere, given, places))
        return pools, {name: array for name, array in arrays.items() if (name in SLOT_ARRAYS) == (block.kind == "slot")}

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


def _reader(block: Block) -> ProgramId:
    return ProgramId("read_slot" if block.kind == "slot" else "read_pages", block.size)


def _writer(block: Block) -> ProgramId:
    return ProgramId("write_slot" if block.kind == "slot" else "write_pages", block.size)

"""Turn trees of segments into the fixed-shape table of chunks that the scan walks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.checks import check_spans

CHUNK = 64
NO_SLOT = -1
# Enough lanes to fill a GPU once multiplied by heads and column blocks, and few enough that idle ones are free.
MAX_LANES = 16


class Segment(NamedTuple):
    """Packed tokens start..start+length, which take the state in `read_slot` to `write_slot`."""

    start: int
    length: int
    read_slot: int
    write_slot: int


class ChunkTable(NamedTuple):
    """Chunks of at most 64 tokens, all int32. A lane is a list of whole trees that one program walks in order."""

    start: np.ndarray | jax.Array  # [chunks] first packed token
    length: np.ndarray | jax.Array  # [chunks]
    load: np.ndarray | jax.Array  # [chunks] slot to begin from, or NO_SLOT to go on from the previous chunk
    store: np.ndarray | jax.Array  # [chunks] slot that receives the state after the chunk, or NO_SLOT
    lane_bounds: np.ndarray | jax.Array  # [lanes + 1] each lane's first chunk, then the number of chunks in use


type _Chunk = tuple[int, int, int, int]


def build_chunk_table(
    trees: Sequence[Sequence[Segment]], *, num_tokens: int, max_segments: int, max_trees: int, num_slots: int
) -> ChunkTable:
    """Validate `trees` and cut them into chunks. The shapes depend only on the keyword arguments.

    The segments of a tree run in order, so one may read what an earlier one wrote. Trees run in any order.
    """
    spans = [(segment.start, segment.length) for tree in trees for segment in tree]
    if len(trees) > max_trees:
        raise ValueError(f"{len(trees)} trees exceed max_trees={max_trees}.")
    if len(spans) > max_segments:
        raise ValueError(f"{len(spans)} segments exceed max_segments={max_segments}.")
    check_spans("segment", spans, num_tokens)
    _check_slots(trees, num_slots)

    lanes: list[list[_Chunk]] = [[] for _ in range(max(1, min(max_trees, num_tokens, MAX_LANES)))]
    # The longest lane sets the time, so place long trees first, each on the shortest lane.
    for tree_chunks in sorted((list(_cut(tree)) for tree in trees), key=len, reverse=True):
        min(lanes, key=len).extend(tree_chunks)
    chunks = [chunk for lane in lanes for chunk in lane]

    capacity = max(1, min(num_tokens, num_tokens // CHUNK + max_segments))
    columns = np.empty((4, capacity), np.int32)
    columns.T[:] = (0, 0, NO_SLOT, NO_SLOT)
    columns.T[: len(chunks)] = np.reshape(chunks, (-1, 4))
    start, length, load, store = columns
    return ChunkTable(start, length, load, store, np.cumsum([0, *map(len, lanes)], dtype=np.int32))


def _cut(tree: Sequence[Segment]) -> Iterator[_Chunk]:
    held = NO_SLOT  # the slot that equals the running state
    for start, length, read_slot, write_slot in tree:
        stop = start + length
        for first in range(start, stop, CHUNK):
            load = read_slot if first == start and read_slot != held else NO_SLOT
            store = write_slot if first + CHUNK >= stop else NO_SLOT
            yield first, min(CHUNK, stop - first), load, store
        held = write_slot


def _check_slots(trees: Sequence[Sequence[Segment]], num_slots: int) -> None:
    writer = {segment.write_slot: index for index, tree in enumerate(trees) for segment in tree}
    if 0 in writer:
        raise ValueError(f"Tree {writer[0]} writes slot 0, which must stay zero.")
    for index, tree in enumerate(trees):
        for segment in tree:
            for slot in (segment.read_slot, segment.write_slot):
                if not 0 <= slot < num_slots:
                    raise ValueError(f"Slot {slot} of {segment} is out of range for a pool of {num_slots} slots.")
                if writer.get(slot, index) != index:
                    raise ValueError(f"Slot {slot} is written by tree {writer[slot]} and also used by tree {index}.")

"""How the kernels find their keys and queries: the pages, and the fixed-shape table of tiles that prefill reads."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.checks import check_spans

TILE = 32
WIDE_TILE = 4 * TILE


class Pages(NamedTuple):
    keys: jax.Array  # [pages, Hkv, D]
    values: jax.Array  # [pages, Hkv, D]
    table: jax.Array  # [table_rows, max_model_len] the page of each position


class QueryRun(NamedTuple):
    """Packed queries start..start+length, at `position` and onwards in row `row` of the page table."""

    start: int
    length: int
    row: int
    position: int


class QueryTable(NamedTuple):
    """Runs cut into tiles of at most 32 queries, all int32. The fields of a tile are those of a `QueryRun`."""

    start: np.ndarray | jax.Array  # [tiles]
    length: np.ndarray | jax.Array  # [tiles]
    row: np.ndarray | jax.Array  # [tiles]
    position: np.ndarray | jax.Array  # [tiles]
    num_tiles: np.ndarray | jax.Array  # [1] how many tiles are in use
    wide_length: np.ndarray | jax.Array  # [tiles] for a back end that joins tiles: the queries to take, or 0 if joined


def build_query_table(runs: Sequence[QueryRun], *, num_tokens: int, max_runs: int) -> QueryTable:
    """Validate `runs` and cut them into tiles. The shapes depend only on the keyword arguments."""
    if len(runs) > max_runs:
        raise ValueError(f"{len(runs)} runs exceed max_runs={max_runs}.")
    check_spans("run", [(run.start, run.length) for run in runs], num_tokens)
    for run in runs:
        if run.row < 0 or run.position < 0:
            raise ValueError(f"{run} has a negative row or position.")
    tiles = [
        (start + offset, min(TILE, length - offset), row, position + offset, _wide_length(offset, length))
        for start, length, row, position in runs
        for offset in range(0, length, TILE)
    ]
    # A tile's cost grows with its position, and a GPU finishes soonest when the costliest start first.
    tiles.sort(key=lambda tile: tile[3], reverse=True)

    columns = np.zeros((5, max(1, min(num_tokens, num_tokens // TILE + max_runs))), np.int32)
    columns.T[: len(tiles)] = np.reshape(tiles, (-1, 5))
    start, length, row, position, wide_length = columns
    return QueryTable(start, length, row, position, np.array([len(tiles)], np.int32), wide_length)


def _wide_length(offset: int, run_length: int) -> int:
    """A wide tile is nearly full, and stays within its run, so that no NaN reaches the run before."""
    remaining = run_length - offset // WIDE_TILE * WIDE_TILE
    if remaining <= WIDE_TILE - TILE:
        return min(TILE, run_length - offset)
    return 0 if offset % WIDE_TILE else min(WIDE_TILE, remaining)

"""How a product is divided among GPU programs: one for each block of outputs of each tile of one group's rows.

A group's tiles start at its first row, wherever that lies, so no tile spans two groups and no row is moved. Each
program finds its tile from the group sizes. A table built outside would take several more launches, and in decode a
launch costs about as much as the product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.tiles import MATMUL_TIERS, MatmulTiles
from pallas_kernels.triton import MIN_DOT_SIZE, Ref

TARGET_PROGRAMS = 256  # about two for each multiprocessor


class Tile(NamedTuple):
    """The block of the result that one program writes."""

    stack_index: tuple[jax.Array, ...]
    """Of its matrix: the group, or nothing if there is no stack."""
    rows: pl.Slice
    outputs: pl.Slice
    live_rows: jax.Array
    live_outputs: jax.Array

    def load_rows(self, x_ref: Ref, inputs: pl.Slice) -> jax.Array:
        """With zeros outside the group and outside `x`."""
        live = self.live_rows[:, None] & inside(inputs, x_ref.shape[1])[None, :]
        return triton.load(x_ref, (self.rows, inputs), live)

    def store(self, out_ref: Ref, block: jax.Array, *leading: jax.Array) -> None:
        live = self.live_rows[:, None] & self.live_outputs[None, :]
        triton.store(out_ref, (*leading, self.rows, self.outputs), block, live)


def tier(rows: int, groups: int) -> int:
    """That of twice the mean group, so that most groups read their weights once."""
    return next((tier for tier in MATMUL_TIERS if tier * groups >= 2 * rows), MATMUL_TIERS[-1])


def spread(tiling: MatmulTiles, rows: int, groups: int, outputs: int) -> MatmulTiles:
    """A few rows make few tiles, and only narrower blocks can then spread the reading of weights over the card."""
    while tiling.rows == MIN_DOT_SIZE < tiling.outputs and programs(tiling, rows, groups, outputs) < TARGET_PROGRAMS:
        tiling = tiling._replace(outputs=tiling.outputs // 2)
    return tiling


def fit(tiling: MatmulTiles, outputs: int, inputs: int) -> MatmulTiles:
    """Narrowed to a small matrix."""

    def at_most(block: int, size: int) -> int:
        return max(MIN_DOT_SIZE, min(block, pl.next_power_of_2(size)))

    return tiling._replace(outputs=at_most(tiling.outputs, outputs), inputs=at_most(tiling.inputs, inputs))


def programs(tiling: MatmulTiles, rows: int, groups: int, outputs: int) -> int:
    """For a grid of one axis, because the others end at 65,535.

    The first row of a group opens a tile, and each further tile takes `tiling.rows` more.
    """
    live_groups = min(rows, groups)
    return (live_groups + (rows - live_groups) // tiling.rows) * pl.cdiv(outputs, tiling.outputs)


def with_own_tile(sizes_ref: Ref, outputs: int, tiling: MatmulTiles, body: Callable[[Tile], None]) -> None:
    """Call `body` with this program's tile, or not at all past the last live one. sizes: [G]."""
    (groups,) = sizes_ref.shape
    # Programs that run together share a tile's rows, and then a group's weights, in the cache.
    blocks = pl.cdiv(outputs, tiling.outputs)
    tile, first_output = lax.div(pl.program_id(0), blocks), lax.rem(pl.program_id(0), blocks) * tiling.outputs

    indices = jnp.arange(pl.next_power_of_2(groups))
    sizes = triton.load(sizes_ref, (indices,), indices < groups)
    tile_counts = triton.ceil_div(sizes, tiling.rows)
    earlier = jnp.cumsum(tile_counts) <= tile
    group = earlier.astype(jnp.int32).sum()

    @pl.when(group < groups)
    def _() -> None:
        offset = (tile - jnp.where(earlier, tile_counts, 0).sum()) * tiling.rows
        row_span = pl.ds(jnp.where(earlier, sizes, 0).sum() + offset, tiling.rows)
        output_span = pl.ds(first_output, tiling.outputs)
        live_rows = offset + jnp.arange(tiling.rows) < sizes_ref[group]
        body(Tile((group,), row_span, output_span, live_rows, inside(output_span, outputs)))


def inside(span: pl.Slice, size: int) -> jax.Array:
    """Which indices of an aligned block lie below `size`. Where blocks divide it, a constant that Triton drops."""
    if size % span.size == 0:
        return jnp.full(span.size, True)
    return span.start + jnp.arange(span.size) < size

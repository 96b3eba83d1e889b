"""The grouped product in Pallas: one program for each block of outputs of each tile of one group's rows.

A group's tiles start at its first row, wherever that lies, so no tile spans two groups and no row is moved. Each
program finds its tile from the group sizes. A table built outside would take several more launches, and in decode a
launch costs about as much as the product.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.tiles import MATMUL_TIERS, MatmulTiles, choose
from pallas_kernels.triton import MIN_DOT_SIZE, Ref

_TARGET_PROGRAMS = 256  # about two for each multiprocessor


def matmul(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, *, interpret: bool, tiles: MatmulTiles | None = None
) -> jax.Array:
    """x [R, I]; weights [G, O, I]; group_sizes [G] -> [R, O]."""
    rows, (groups, outputs, inputs) = len(x), weights.shape
    tiling = choose_tiling(rows, groups, outputs, inputs, x.dtype, tiles)
    (out,) = triton.launch(
        partial(_multiply_tile, tiling=tiling),
        name="grouped_matmul",
        # One axis, because the others end at 65,535.
        grid=(_max_tiles(rows, groups, tiling.rows) * pl.cdiv(outputs, tiling.outputs),),
        outputs=(jax.ShapeDtypeStruct((rows, outputs), x.dtype),),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(group_sizes, x, weights)
    return out


def choose_tiling(
    rows: int, groups: int, outputs: int, inputs: int, dtype: jax.typing.DTypeLike, given: MatmulTiles | None = None
) -> MatmulTiles:
    """The tier of twice the mean group, so that most groups read their weights once, narrowed to these sizes."""
    tier = next((tier for tier in MATMUL_TIERS if tier * groups >= 2 * rows), MATMUL_TIERS[-1])
    tiling = given or choose(MatmulTiles, f"grouped_matmul_{tier}", dtype)
    # A few rows make few tiles, and only narrower blocks can then spread the reading of weights over the card.
    tiles = _max_tiles(rows, groups, tiling.rows)
    while tiling.rows == MIN_DOT_SIZE < tiling.outputs and tiles * pl.cdiv(outputs, tiling.outputs) < _TARGET_PROGRAMS:
        tiling = tiling._replace(outputs=tiling.outputs // 2)
    return tiling._replace(outputs=_fit(tiling.outputs, outputs), inputs=_fit(tiling.inputs, inputs))


def _fit(block: int, size: int) -> int:
    return max(MIN_DOT_SIZE, min(block, pl.next_power_of_2(size)))


def _max_tiles(rows: int, groups: int, row_tile: int) -> int:
    """The first row of a group opens a tile, and each further tile takes `row_tile` more."""
    live_groups = min(rows, groups)
    return live_groups + (rows - live_groups) // row_tile


def _multiply_tile(sizes_ref: Ref, x_ref: Ref, weights_ref: Ref, out_ref: Ref, *, tiling: MatmulTiles) -> None:
    """sizes [G]; x [R, I]; weights [G, O, I]. Writes one block of out [R, O], or nothing past the last live tile."""
    groups, outputs, inputs = weights_ref.shape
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
        live_rows = (offset + jnp.arange(tiling.rows) < sizes_ref[group])[:, None]
        live_outputs = _inside(output_span, outputs)

        def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
            input_span = pl.ds(block * tiling.inputs, tiling.inputs)
            live_inputs = _inside(input_span, inputs)
            x = triton.load(x_ref, (row_span, input_span), live_rows & live_inputs[None, :])
            weights = triton.load(
                weights_ref, (group, output_span, input_span), live_outputs[:, None] & live_inputs[None, :]
            )
            return total + triton.dot(x, weights, transpose_b=True)

        zeros = jnp.zeros((tiling.rows, tiling.outputs), jnp.float32)
        total = lax.fori_loop(0, pl.cdiv(inputs, tiling.inputs), add_block, zeros)
        triton.store(out_ref, (row_span, output_span), total, live_rows & live_outputs[None, :])


def _inside(span: pl.Slice, size: int) -> jax.Array:
    """Which indices of an aligned block lie below `size`. Where blocks divide it, a constant that Triton drops."""
    if size % span.size == 0:
        return jnp.full(span.size, True)
    return span.start + jnp.arange(span.size) < size

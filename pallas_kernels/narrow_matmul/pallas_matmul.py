"""The narrow products in Pallas. No wide weight leaves the registers.

The weights are the left operand of the tensor cores, since an H100 takes only that one from registers.
"""

from bisect import bisect_left
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import triton
from pallas_kernels.grouped_matmul import pallas_tiles
from pallas_kernels.grouped_matmul.pallas_tiles import TARGET_PROGRAMS, Tile, inside
from pallas_kernels.narrow_matmul import pallas_widen
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix
from pallas_kernels.tiles import NARROW_TIERS, MatmulTiles, choose
from pallas_kernels.triton import MIN_DOT_SIZE, Ref

_MOST_RUNS = 16
"""Of inputs with scales of their own, in one block. More scales would not fit the registers."""
_MOST_PARTS = 8
_LEAST_INPUTS_PER_ROW = 16
"""In a part. Its sums take 8 bytes a row to write and read, which is then at most half of its one-byte codes."""


def matmul(
    x: jax.Array, matrix: NarrowMatrix, out_dtype: DTypeLike, *, interpret: bool, tiles: MatmulTiles | None = None
) -> jax.Array:
    """x [T, I]; matrix [O, I] -> [T, O]."""
    rows, outputs = len(x), matrix.shape[0]
    tiling = choose_tiling(rows, matrix, x.dtype, tiles)
    parts = count_parts(rows, matrix, tiling)
    (sums,) = triton.launch(
        partial(_multiply_part, tiling=tiling),
        name="narrow_matmul",
        # Programs that run together share a block of weights in the cache.
        grid=(pl.cdiv(rows, tiling.rows), pl.cdiv(outputs, tiling.outputs), parts),
        outputs=(jax.ShapeDtypeStruct((parts, rows, outputs), jnp.float32 if parts > 1 else out_dtype),),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(x, pallas_widen.as_operand(matrix))
    # XLA fuses plain additions into whatever reads the result, where a reduction may take a launch of its own.
    return sum((sums[part] for part in range(1, parts)), sums[0]).astype(out_dtype)


def grouped_matmul(
    x: jax.Array, matrix: NarrowMatrix, group_sizes: jax.Array, *, interpret: bool, tiles: MatmulTiles | None = None
) -> jax.Array:
    """x [R, I]; matrix [G, O, I]; group_sizes [G] -> [R, O]."""
    rows, (groups, outputs, _) = len(x), matrix.shape
    tiling = choose_tiling(rows, matrix, x.dtype, tiles)
    (out,) = triton.launch(
        partial(_multiply_group, tiling=tiling),
        name="narrow_grouped_matmul",
        grid=(pallas_tiles.programs(tiling, rows, groups, outputs),),
        outputs=(jax.ShapeDtypeStruct((rows, outputs), x.dtype),),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(group_sizes, x, pallas_widen.as_operand(matrix))
    return out


def choose_tiling(rows: int, matrix: NarrowMatrix, dtype: DTypeLike, given: MatmulTiles | None = None) -> MatmulTiles:
    """For a matrix or a stack: the table's for these rows, or `given`, narrowed to its sizes and groups."""
    *stack, outputs, inputs = matrix.shape
    if stack:
        tiling = given or choose(MatmulTiles, f"narrow_grouped_matmul_{pallas_tiles.tier(rows, *stack)}", dtype)
        tiling = pallas_tiles.spread(tiling, rows, stack[0], outputs)
    else:
        tiling = given or _plain_tiling(rows, outputs, dtype)
    longest = max(MIN_DOT_SIZE, _MOST_RUNS * pallas_widen.shared_run(matrix.group, tiling.inputs))
    return pallas_tiles.fit(tiling, outputs, min(inputs, longest))


def count_parts(rows: int, matrix: NarrowMatrix, tiling: MatmulTiles) -> int:
    """A few rows and outputs make too few programs to fill the card. The inputs are then divided among more."""
    outputs, inputs = matrix.shape
    wanted = pl.cdiv(TARGET_PROGRAMS, _count_tiles(rows, outputs, tiling))
    # A part of one block would have nothing to fetch while it computes.
    worthwhile = inputs // max(2 * tiling.inputs, _LEAST_INPUTS_PER_ROW * rows)
    return max(1, min(wanted, worthwhile, _MOST_PARTS))


def _plain_tiling(rows: int, outputs: int, dtype: DTypeLike) -> MatmulTiles:
    """The tier that reads the weights once, or a lower one if its large tiles would leave much of the card idle."""
    fitting = min(bisect_left(NARROW_TIERS, rows), len(NARROW_TIERS) - 1)
    # The lowest tier is only for the rows that it holds, since it widens the weights anew for every 16.
    for tier in reversed(NARROW_TIERS[min(fitting, 1) : fitting + 1]):
        tiling = choose(MatmulTiles, f"narrow_matmul_{tier}", dtype)
        if 2 * _count_tiles(rows, outputs, tiling) >= TARGET_PROGRAMS:
            break
    return tiling


def _count_tiles(rows: int, outputs: int, tiling: MatmulTiles) -> int:
    return pl.cdiv(rows, tiling.rows) * pl.cdiv(outputs, tiling.outputs)


def _multiply_part(x_ref: Ref, refs: NarrowMatrix, sums_ref: Ref, *, tiling: MatmulTiles) -> None:
    """x [T, I]; refs [O, I]. Writes one block of sums [parts, T, O], from that part's share of the inputs."""
    parts, rows, outputs = sums_ref.shape
    row_span = pl.ds(pl.program_id(0) * tiling.rows, tiling.rows)
    output_span = pl.ds(pl.program_id(1) * tiling.outputs, tiling.outputs)
    tile = Tile((), row_span, output_span, inside(row_span, rows), inside(output_span, outputs))
    part, blocks = pl.program_id(2), pl.cdiv(x_ref.shape[1], tiling.inputs)
    bounds = (0, blocks) if parts == 1 else (lax.div(part * blocks, parts), lax.div((part + 1) * blocks, parts))
    tile.store(sums_ref, _product(x_ref, refs, tile, tiling, *bounds), part)


def _multiply_group(sizes_ref: Ref, x_ref: Ref, refs: NarrowMatrix, out_ref: Ref, *, tiling: MatmulTiles) -> None:
    """sizes [G]; x [R, I]; refs [G, O, I]. Writes one block of out [R, O], or nothing past the last live tile."""

    def multiply(tile: Tile) -> None:
        tile.store(out_ref, _product(x_ref, refs, tile, tiling, 0, pl.cdiv(x_ref.shape[1], tiling.inputs)))

    pallas_tiles.with_own_tile(sizes_ref, out_ref.shape[1], tiling, multiply)


def _product(
    x_ref: Ref, refs: NarrowMatrix, tile: Tile, tiling: MatmulTiles, first: jax.Array | int, stop: jax.Array | int
) -> jax.Array:
    """float32 [rows, outputs] of the tile, summed over these blocks of inputs."""

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        span = pl.ds(block * tiling.inputs, tiling.inputs)
        weights = pallas_widen.load_block(refs, tile, span, x_ref.shape[1]).astype(x_ref.dtype)
        return total + triton.dot(weights, tile.load_rows(x_ref, span), transpose_b=True)

    total = lax.fori_loop(first, stop, add_block, jnp.zeros((tiling.outputs, tiling.rows), jnp.float32))
    return reduce(jnp.multiply, pallas_widen.row_factors(refs, tile), total).T

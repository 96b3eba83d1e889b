"""The grouped product in Pallas."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.grouped_matmul import pallas_tiles
from pallas_kernels.grouped_matmul.pallas_tiles import Tile, inside
from pallas_kernels.tiles import MatmulTiles, choose
from pallas_kernels.triton import Ref


def matmul(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, *, interpret: bool, tiles: MatmulTiles | None = None
) -> jax.Array:
    """x [R, I]; weights [G, O, I]; group_sizes [G] -> [R, O]."""
    rows, (groups, outputs, inputs) = len(x), weights.shape
    tiling = choose_tiling(rows, groups, outputs, inputs, x.dtype, tiles)
    (out,) = triton.launch(
        partial(_multiply_tile, tiling=tiling),
        name="grouped_matmul",
        grid=(pallas_tiles.programs(tiling, rows, groups, outputs),),
        outputs=(jax.ShapeDtypeStruct((rows, outputs), x.dtype),),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(group_sizes, x, weights)
    return out


def choose_tiling(
    rows: int, groups: int, outputs: int, inputs: int, dtype: jax.typing.DTypeLike, given: MatmulTiles | None = None
) -> MatmulTiles:
    """The table's for these rows, or `given`, narrowed to these sizes."""
    tiling = given or choose(MatmulTiles, f"grouped_matmul_{pallas_tiles.tier(rows, groups)}", dtype)
    return pallas_tiles.fit(pallas_tiles.spread(tiling, rows, groups, outputs), outputs, inputs)


def _multiply_tile(sizes_ref: Ref, x_ref: Ref, weights_ref: Ref, out_ref: Ref, *, tiling: MatmulTiles) -> None:
    """sizes [G]; x [R, I]; weights [G, O, I]. Writes one block of out [R, O], or nothing past the last live tile."""
    _, outputs, inputs = weights_ref.shape

    def multiply(tile: Tile) -> None:
        def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds(block * tiling.inputs, tiling.inputs)
            x, live = tile.load_rows(x_ref, span), tile.live_outputs[:, None] & inside(span, inputs)[None, :]
            weights = triton.load(weights_ref, (*tile.stack_index, tile.outputs, span), live)
            return total + triton.dot(x, weights, transpose_b=True)

        zeros = jnp.zeros((tiling.rows, tiling.outputs), jnp.float32)
        tile.store(out_ref, lax.fori_loop(0, pl.cdiv(inputs, tiling.inputs), add_block, zeros))

    pallas_tiles.with_own_tile(sizes_ref, outputs, tiling, multiply)

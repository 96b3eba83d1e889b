"""The grouped product in plain JAX: a loop over the groups that have rows, and within each over tiles of its rows.

XLA copies a slice before it multiplies by it, so a group's weights are sliced once, outside the loop over its tiles.
A large matrix is taken in two bands of its outputs, so that the copy is still in the processor's cache when it is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.rows import at

_slice = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
# On a CPU a product of several rows has a fixed cost of some tens of rows, which a product of one row avoids.
_MIN_TILE, _MAX_TILE = 8, 64
_CACHED_BYTES = 4 << 20

type _Carry = tuple[jax.Array, jax.Array, jax.Array]


def _product_with(band: jax.Array) -> Callable[[jax.Array], jax.Array]:
    return lambda x: jnp.einsum(
        "ri,oi->ro", x, band, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )


def matmul(
    x: jax.Array,
    weights: Any,
    group_sizes: jax.Array,
    product_with: Callable[[Any], Callable[[jax.Array], jax.Array]] = _product_with,
) -> jax.Array:
    """Shapes as in `grouped_matmul.matmul`.

    `weights` may be a tree of arrays [G, O, ...]. `product_with` takes a band of it, and gives what multiplies a tile.
    """
    rows, (groups, outputs, inputs) = len(x), weights.shape
    tile, width = row_tile(rows, groups), band_width(outputs, inputs)
    bands = jax.tree.map(lambda array: array.reshape(-1, width, array.shape[-1]), weights)
    stops = jnp.cumsum(group_sizes)

    def multiply_band(carry: _Carry) -> _Carry:
        start, column, out = carry
        group = jnp.argmax(stops > start)
        stop, band = at(stops, group), (group * outputs + column) // width
        multiply = product_with(jax.tree.map(lambda array: at(array, band), bands))

        def multiply_tile(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            start, out = carry
            # Rows past the group are written again by their own. A tile that would pass R moves back instead, over
            # finished rows, and keeps them.
            first = jnp.minimum(start, rows - tile)
            product = multiply(_slice(x, first, tile))
            finished = (first + np.arange(tile) < start)[:, None]
            before = lax.dynamic_slice(out, (first, column), (tile, width), allow_negative_indices=False)
            block = jnp.where(finished, before, product.astype(out.dtype))
            return start + tile, lax.dynamic_update_slice(out, block, (first, column), allow_negative_indices=False)

        out = lax.while_loop(lambda carry: carry[0] < stop, multiply_tile, (start, out))[1]
        return jnp.where(column + width == outputs, stop, start), (column + width) % outputs, out

    initial = (jnp.int32(0), jnp.int32(0), jnp.zeros((rows, outputs), x.dtype))
    return lax.while_loop(lambda carry: carry[0] < stops[-1], multiply_band, initial)[2]


def band_width(outputs: int, inputs: int) -> int:
    """A CPU multiplies in float32 whatever the dtype. More bands gain it little, and each makes a GPU's host wait."""
    return outputs // 2 if outputs % 2 == 0 and 4 * outputs * inputs > _CACHED_BYTES else outputs


def row_tile(rows: int, groups: int) -> int:
    """About the mean group, or one row where that is two or fewer."""
    if rows <= 2 * groups:
        return 1
    mean = -(-rows // groups)
    return min(rows, _MAX_TILE, max(_MIN_TILE, 1 << (mean - 1).bit_length()))

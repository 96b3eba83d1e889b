"""The cases of the products with weights: the experts', and those of every narrow matrix."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybridlm.loading.narrow_format import NarrowFormat
from hybridlm.self_check.case import Case, Draws
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, grouped_matmul, narrow_matmul
from pallas_kernels.grouped_matmul import pallas_matmul as pallas_wide
from pallas_kernels.narrow_matmul import NarrowMatrix
from pallas_kernels.narrow_matmul import pallas_matmul as pallas_narrow
from pallas_kernels.tiles import CHOICES, MATMUL_TIERS, MatmulTiles

_GROUP_SIZES = (1, 3, 20, 150)
"""The other groups are empty, and the last has more rows than the table's tiles."""
_WIDEST_BLOCK = max(CHOICES["outputs"])
_MOST_ROWS = 2**16
"""No larger product has a tiling of its own."""


def product_cases(shapes: Shapes, draws: Draws) -> Iterator[Case]:
    yield from (_wide_stack(stack, draws) for stack in shapes.stacks)
    # A head would take gigabytes, so a matrix keeps one block of its outputs and any that are left over. Many matrices
    # then make the same case.
    tilings: dict[tuple[NarrowFormat, tuple[int, int]], dict[MatmulTiles, int]] = {}
    for form, shape in shapes.narrow:
        choose = partial(pallas_narrow.choose_tiling, matrix=form.describe(shape), dtype=draws.dtype)
        if len(shape) == 3:
            yield _narrow_stack(form, shape, choose, draws)
        else:
            kept = min(shape[0], _WIDEST_BLOCK + shape[0] % _WIDEST_BLOCK)
            tilings.setdefault((form, (kept, shape[1])), {}).update(_fewest_rows(choose, _MOST_ROWS))
    yield from (_narrow_matrix(form.describe(shape), each, draws) for (form, shape), each in tilings.items())


def _narrow_matrix(shapes: NarrowMatrix, tilings: dict[MatmulTiles, int], draws: Draws) -> Case:
    """With each tiling, on the fewest rows that choose it, or on a little more than one tile."""
    row_counts = {tiles: min(rows, tiles.rows + 3) for tiles, rows in tilings.items()}

    def run(x: jax.Array, matrix: NarrowMatrix, *, backend: Backend) -> list[jax.Array]:
        if backend == "xla":
            out = jnp.matmul(x, matrix.widen().astype(x.dtype).T, precision=lax.Precision.HIGHEST)
            return [out[:rows] for rows in row_counts.values()]
        multiply = partial(pallas_narrow.matmul, matrix=matrix, out_dtype=x.dtype, interpret=backend == "interpret")
        return [multiply(x[:rows], tiles=tiles) for tiles, rows in row_counts.items()]

    x = draws.activations(max(row_counts.values()), shapes.shape[1])
    return Case(("narrow_matmul",), run, (x, draws.narrow(shapes)))


def _wide_stack(stack: tuple[int, ...], draws: Draws) -> Case:
    groups, outputs, inputs = stack
    choose = partial(pallas_wide.choose_tiling, groups=groups, outputs=outputs, inputs=inputs, dtype=draws.dtype)
    row_counts, sizes = _group_sizes(groups, choose)

    def run(x: jax.Array, matrix: jax.Array, signs: jax.Array, sizes: list[jax.Array], *, backend: Backend) -> Any:
        weights = signs * matrix  # drawing a whole stack on the host would take seconds
        if backend == "xla":
            out = grouped_matmul.matmul(x, weights, sizes[-1], backend=backend)
            return [out[:rows] for rows in row_counts]
        return _resized(partial(grouped_matmul.matmul, backend=backend), x, weights, row_counts, sizes)

    x, matrix = draws.activations(sum(_GROUP_SIZES), inputs), draws.activations(outputs, inputs)
    signs = (2 * draws.indices(2, groups, outputs, 1) - 1).astype(draws.dtype)
    return Case(("grouped_matmul",), run, (x, matrix, signs, sizes))


def _narrow_stack(
    form: NarrowFormat, stack: tuple[int, ...], choose: Callable[[int], MatmulTiles], draws: Draws
) -> Case:
    """Only the matrices that have rows are drawn, and only they are widened for XLA."""
    groups, outputs, inputs = stack
    row_counts, sizes = _group_sizes(groups, choose)
    live = np.flatnonzero(sizes[-1])

    def run(x: jax.Array, drawn: NarrowMatrix, sizes: list[jax.Array], *, backend: Backend) -> Any:
        if backend == "xla":
            out = grouped_matmul.matmul(x, drawn.widen().astype(x.dtype), sizes[-1][live], backend=backend)
            return [out[:rows] for rows in row_counts]
        matrix = drawn.map_rows(lambda array: jnp.zeros((groups, *array.shape[1:]), array.dtype).at[live].set(array))
        return _resized(partial(narrow_matmul.grouped_matmul, backend=backend), x, matrix, row_counts, sizes)

    x, drawn = draws.activations(sum(_GROUP_SIZES), inputs), draws.narrow(form.describe((len(live), outputs, inputs)))
    return Case(("narrow_grouped_matmul",), run, (x, drawn, sizes))


def _group_sizes(groups: int, choose: Callable[[int], MatmulTiles]) -> tuple[list[int], list[np.ndarray]]:
    """A number of rows for each tiling, and the sizes of the groups within so many of the same few rows."""
    row_counts = sorted(_fewest_rows(choose, groups * MATMUL_TIERS[-1]).values())
    group_of_row = np.repeat([0, groups // 3, groups // 2, groups - 1], _GROUP_SIZES)
    return row_counts, [np.bincount(group_of_row[:rows], minlength=groups).astype(np.int32) for rows in row_counts]


def _resized(
    multiply: Callable[..., jax.Array], x: jax.Array, weights: Any, row_counts: list[int], sizes: list[jax.Array]
) -> list[jax.Array]:
    """The number of rows selects the tiling, so `x` is cut short or padded."""
    resized = (jnp.pad(x, ((0, rows), (0, 0)))[:rows] for rows in row_counts)
    return [multiply(rows, weights, each)[: len(x)] for rows, each in zip(resized, sizes, strict=True)]


def _fewest_rows(choose: Callable[[int], MatmulTiles], most: int) -> dict[MatmulTiles, int]:
    """For each tiling, the least power of two of rows that gets it."""
    return {choose(2**power): 2**power for power in reversed(range(most.bit_length()))}

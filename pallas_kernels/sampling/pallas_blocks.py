"""How the sampling kernels read a row: all of it in tiles, or only the blocks whose highest score can matter."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.sampling.rules import BLOCK
from pallas_kernels.triton import Ref

_TILE_BLOCKS = 32


def num_blocks(logits: jax.Array) -> int:
    """A power of two, so the last may be empty."""
    return max(_TILE_BLOCKS, pl.next_power_of_2(pl.cdiv(logits.shape[1], BLOCK)))


def per_block(logits: jax.Array, dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(logits), num_blocks(logits)), dtype)


def tile_grid(logits: jax.Array) -> tuple[int, int]:
    return num_blocks(logits) // _TILE_BLOCKS, len(logits)


def own_tile() -> tuple[jax.Array, jax.Array, jax.Array]:
    """In a program of `tile_grid`: its row, its blocks [32], and their tokens [32, BLOCK]."""
    blocks = pl.program_id(0) * _TILE_BLOCKS + jnp.arange(_TILE_BLOCKS)
    return pl.program_id(1), blocks, _tokens_of(blocks)


def _tokens_of(blocks: jax.Array) -> jax.Array:
    return blocks[:, None] * BLOCK + jnp.arange(BLOCK)[None, :]


def read(ref: Ref, row: jax.Array, tokens: jax.Array) -> jax.Array:
    """-inf past the end of the vocabulary."""
    inside = tokens < ref.shape[1]
    return jnp.where(inside, triton.load(ref, (row, tokens), inside), -jnp.inf)


class Listed(NamedTuple):
    """The first `length` entries of `ref[row]` are blocks, in rising order."""

    ref: Ref
    row: jax.Array
    length: jax.Array

    def fold[T](
        self,
        add: Callable[[T, jax.Array], T],
        start: T,
        *,
        tile: int,
        first: jax.Array | int = 0,
        stride: int = 1,
    ) -> T:
        """Call `add(result, tokens)` on [`tile`, BLOCK] tokens at a time, for every `stride`th tile from `first` on.

        Tokens that only fill the last tile lie past the vocabulary.
        """
        tiles = triton.ceil_div(self.length, tile)

        def add_tile(turn: jax.Array, result: T) -> T:
            entries = (first + turn * stride) * tile + jnp.arange(tile)
            listed = entries < self.length
            blocks = jnp.where(listed, triton.load(self.ref, (self.row, entries), listed), self.ref.shape[1])
            return add(result, _tokens_of(blocks))

        result: T = lax.fori_loop(0, triton.ceil_div(jnp.maximum(tiles - first, 0), stride), add_tile, start)
        return result


def list_blocks(ref: Ref, row: jax.Array, wanted: jax.Array, *, interpret: bool) -> Listed:
    """Overwrite `ref[row]` with the blocks that are `wanted`. The others go to its end, so each has its own address."""
    blocks, flags = jnp.arange(len(wanted)), wanted.astype(jnp.int32)
    so_far = jnp.cumsum(flags)
    triton.barrier(interpret=interpret)
    ref[row, jnp.where(wanted, so_far - 1, len(wanted) - 1 - (blocks - so_far))] = blocks
    triton.barrier(interpret=interpret)
    return Listed(ref, row, flags.sum())

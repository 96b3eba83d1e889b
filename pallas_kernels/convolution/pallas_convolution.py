"""The convolution in Pallas. A program takes a tile of tokens and one block of channels, which is a head if normed.

In prefill any token may read any window, so the kernel only reads the pool. It sets the new windows aside, and a
second launch puts them in. In decode a window belongs to one row, so the program that reads it also writes it.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.convolution.layout import NORM_EPS, Parts, Windows
from pallas_kernels.triton import Ref

_MAX_BLOCK = 256  # with 128, prefill spills on an H100 at half of Nemotron 3 Nano's channels
_WRITE_BLOCK = 1024
_WARPS = 4
_TILE_ELEMENTS = 8192  # over all taps: 64 for each thread


def prefill(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    pool: jax.Array,
    windows: Windows,
    parts: Parts,
    *,
    interpret: bool,
) -> tuple[list[jax.Array], jax.Array]:
    """x [T, C]; weight [C, W + 1]; bias [C]; pool [slots, W, C] -> [T, width] for each part, pool."""
    new_windows, *out = triton.launch(
        partial(_prefill, parts=parts),
        name="convolution_prefill",
        grid=_grid(max(len(x), len(windows.write_slots)), pool, parts),
        outputs=[jax.ShapeDtypeStruct((len(windows.write_slots), *pool.shape[1:]), x.dtype), *_results(x, parts)],
        warps=_WARPS,
        interpret=interpret,
    )(pool, windows, x, weight, bias)
    (pool,) = triton.launch(
        _write_windows,
        name="convolution_write",
        grid=(len(new_windows), pl.cdiv(x.shape[1], _WRITE_BLOCK)),
        outputs=[jax.ShapeDtypeStruct(pool.shape, pool.dtype)],
        aliases={0: 0},
        warps=_WARPS,
        interpret=interpret,
    )(pool, windows.write_slots, new_windows)
    return out, pool


def decode(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    pool: jax.Array,
    slots: jax.Array,
    parts: Parts,
    *,
    interpret: bool,
) -> tuple[list[jax.Array], jax.Array]:
    """x [R, C]; weight [C, W + 1]; bias [C]; pool [slots, W, C]; slots [R] -> [R, width] for each part, pool."""
    pool, *out = triton.launch(
        partial(_decode, parts=parts, interpret=interpret),
        name="convolution_decode",
        grid=_grid(len(x), pool, parts),
        outputs=[jax.ShapeDtypeStruct(pool.shape, pool.dtype), *_results(x, parts)],
        aliases={0: 0},
        warps=_WARPS,
        interpret=interpret,
    )(pool, slots, x, weight, bias)
    return out, pool


def _tile_shape(pool: jax.Array | Ref, parts: Parts) -> tuple[int, int, int]:
    """Taps, rows and a block of channels. Every part starts with a block, and only the last may end inside one."""
    taps = pl.next_power_of_2(pool.shape[1] + 1)
    block = parts.head_size if parts.lengths else math.gcd(_MAX_BLOCK, *parts.widths)
    return taps, max(1, _TILE_ELEMENTS // (taps * block)), block


def _grid(rows: int, pool: jax.Array, parts: Parts) -> tuple[int, int]:
    _, count, block = _tile_shape(pool, parts)
    return pl.cdiv(pool.shape[2], block), pl.cdiv(rows, count)


def _results(x: jax.Array, parts: Parts) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((len(x), width), x.dtype) for width in parts.widths]


class _Tile:
    """Inside a kernel, this program's places in a window, rows and channels, each along an axis of its own.

    Place W is the token itself. All three may run past the arrays' ends.
    """

    def __init__(self, pool_ref: Ref, parts: Parts) -> None:
        taps, count, block = _tile_shape(pool_ref, parts)
        self.parts, self.size = parts, pool_ref.shape[1]
        self.first_channel, self.first_row = pl.program_id(0) * block, pl.program_id(1) * count
        self.places = jnp.arange(taps)[:, None, None]
        self.rows = (self.first_row + jnp.arange(count))[None, :, None]
        self.channels = (self.first_channel + jnp.arange(block))[None, None, :]
        self.inside = self.channels < pool_ref.shape[2]

    def read(self, ref: Ref, *index: jax.Array, live: jax.Array) -> jax.Array:
        """`ref[*index, channels]`, and zeros where not `live`."""
        return triton.load(ref, (*index, self.channels), live & self.inside)

    def slots(self, ref: Ref) -> jax.Array:
        """`ref[rows]`, and -1 past its end."""
        listed = self.rows < ref.shape[0]
        return jnp.where(listed, triton.load(ref, (self.rows,), listed), -1)

    def convolve(self, inputs: jax.Array, weight_ref: Ref, bias_ref: Ref, out_refs: Sequence[Ref]) -> None:
        """Write the result for `inputs` [places, rows, channels], which are zero past place W."""
        taps = triton.load(weight_ref, (self.channels, self.places), self.inside & (self.places <= self.size))
        total = (inputs.astype(jnp.float32) * taps).sum(axis=0, keepdims=True)
        if bias_ref is not None:
            total += triton.load(bias_ref, (self.channels,), self.inside)
        out, parts = jax.nn.silu(total), self.parts
        owners = [
            (start <= self.first_channel) & (self.first_channel < start + width)
            for start, width in zip(parts.starts, parts.widths, strict=True)
        ]
        if parts.lengths:
            inverse_length = lax.rsqrt((out * out).sum(axis=2, keepdims=True) + NORM_EPS)
            scale = jnp.ones_like(inverse_length)
            for owner, length in zip(owners, parts.lengths, strict=False):
                scale = jnp.where(owner, length * inverse_length, scale)
            out *= scale
        live = (self.rows < out_refs[0].shape[0]) & self.inside
        for owner, start, ref in zip(owners, parts.starts, out_refs, strict=True):
            triton.store(ref, (self.rows, self.channels - start), out, live & owner)


def _prefill(
    pool_ref: Ref, windows: Ref, x_ref: Ref, weight_ref: Ref, bias_ref: Ref, new_ref: Ref, *out_refs: Ref, parts: Parts
) -> None:
    """A tile of the T tokens, and the same rows of the new windows [S, W, C], where their slot is not -1."""
    tile, tokens = _Tile(pool_ref, parts), x_ref.shape[0]
    earlier = tile.places < tile.size

    def gather(sources: jax.Array, live: jax.Array) -> jax.Array:
        stored, offsets = live & (sources >= tokens), jnp.maximum(sources - tokens, 0)
        slots = triton.load(windows.read_slots, (lax.div(offsets, tile.size),), stored)
        from_pool = tile.read(pool_ref, slots, lax.rem(offsets, tile.size), live=stored)
        return jnp.where(stored, from_pool, tile.read(x_ref, sources, live=live & (sources < tokens)))

    listed = tile.rows < tokens
    sources = triton.load(windows.token_sources, (tile.rows, tile.places), listed & earlier)
    inputs = gather(jnp.where(earlier, sources, tile.rows), listed & (tile.places <= tile.size))
    tile.convolve(inputs, weight_ref, bias_ref, out_refs)

    @pl.when(tile.first_row < new_ref.shape[0])
    def _() -> None:
        written = (tile.slots(windows.write_slots) >= 0) & earlier
        values = gather(triton.load(windows.window_sources, (tile.rows, tile.places), written), written)
        triton.store(new_ref, (tile.rows, tile.places, tile.channels), values, written & tile.inside)


def _write_windows(_aliased_pool: Ref, slots_ref: Ref, new_ref: Ref, pool_ref: Ref) -> None:
    """A run of the channels of one new window [W, C]."""
    row, (size, width) = pl.program_id(0), pool_ref.shape[1:]
    slot, places = slots_ref[row], jnp.arange(pl.next_power_of_2(size))[:, None]
    channels = (pl.program_id(1) * _WRITE_BLOCK + jnp.arange(_WRITE_BLOCK))[None, :]
    inside = (places < size) & (channels < width)

    @pl.when(slot >= 0)
    def _() -> None:
        triton.store(pool_ref, (slot, places, channels), triton.load(new_ref, (row, places, channels), inside), inside)


def _decode(
    _aliased_pool: Ref,
    slots_ref: Ref,
    x_ref: Ref,
    weight_ref: Ref,
    bias_ref: Ref,
    pool_ref: Ref,
    *out_refs: Ref,
    parts: Parts,
    interpret: bool,
) -> None:
    """A tile of the R rows, and this block of their windows."""
    tile = _Tile(pool_ref, parts)
    slots, places, size = tile.slots(slots_ref), tile.places, tile.size
    live = slots >= 0
    window = tile.read(pool_ref, slots, places, live=live & (places < size))
    inputs = jnp.where(places == size, tile.read(x_ref, tile.rows, live=live), window)
    tile.convolve(inputs, weight_ref, bias_ref, out_refs)
    # Every thread must have read its part of the windows before any moves them on.
    triton.barrier(interpret=interpret)
    # The interpreter writes masked entries' old values back, and wraps -1 to an address that may be live.
    kept = live & (places > 0) & (places <= size)
    targets = jnp.where(kept, slots, pool_ref.shape[0])
    triton.store(pool_ref, (targets, places - 1, tile.channels), inputs, kept & tile.inside)

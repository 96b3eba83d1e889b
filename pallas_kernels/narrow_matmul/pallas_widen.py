"""Loads a block of a narrow matrix inside a kernel, and widens it in registers.

Some GPUs convert integers to floats more slowly than they read them, so the codes' bits are laid into floats instead.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.grouped_matmul.pallas_tiles import Tile, inside
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix, Number
from pallas_kernels.triton import Ref

# From 2^23 on, a float32 counts in steps of 1, so an integer in its lowest bits adds itself.
_COUNTING, _COUNTING_BITS = 2**23, 0x4B000000


class _Encoding(NamedTuple):
    """A code's number is (its float - zero) * unit. Both go into the scales and zero points, which are far fewer."""

    zero: int
    unit: int


def as_operand(matrix: NarrowMatrix) -> NarrowMatrix:
    """What a kernel takes. Its `shape` is no longer the matrix's."""
    for array in jax.tree.leaves((matrix.scales, matrix.zero_points)):
        if triton.addressable(array) is not array:
            raise ValueError(f"The kernels cannot address one-byte scales or zero points of shape {list(array.shape)}.")
    return replace(matrix, codes=triton.addressable(matrix.codes))


def shared_run(group: int | None, block: int) -> int:
    """The longest runs, into which an aligned block of inputs can be cut, that each lie within one group."""
    return block if group is None else min(block, group & -group)


def load_block(refs: NarrowMatrix, tile: Tile, span: pl.Slice, inputs: int) -> jax.Array:
    """float32 [the tile's outputs, the inputs of `span`], still without the `row_factors`. The matrix has `inputs`."""
    block, (zero, unit) = _floats(_load_codes(refs, tile, span, inputs), refs.number), _encoding(refs.number)
    run = shared_run(refs.group, int(span.size))

    def by_input(by_run: jax.Array) -> jax.Array:
        if run == span.size:
            return by_run
        return jnp.broadcast_to(by_run[:, :, None], (*by_run.shape, run)).reshape(block.shape)

    if refs.zero_points is not None:
        block -= by_input(zero + _load_runs(refs.zero_points, tile, span, refs.group).astype(jnp.float32) / unit)
    elif zero:
        block -= zero
    if refs.group is None:
        return block
    return block * by_input(_scale(_load_runs(refs.scales, tile, span, refs.group)) * unit)


def row_factors(refs: NarrowMatrix, tile: Tile) -> list[jax.Array]:
    """The columns that the tile's outputs are still to be multiplied by: scales that hold for a whole row."""
    factors = [] if refs.row_scales is None else [_load_column(refs.row_scales, tile, 0)]
    if refs.group is None:
        factors.append(_scale(_load_column(refs.scales, tile, 0)) * _encoding(refs.number).unit)
    return factors


def _load_codes(refs: NarrowMatrix, tile: Tile, span: pl.Slice, inputs: int) -> jax.Array:
    """As uint8."""
    per_element = refs.codes_per_byte * refs.codes.dtype.itemsize
    elements = _coarser(span, per_element)
    live = tile.live_outputs[:, None] & inside(elements, inputs // per_element)[None, :]
    codes = triton.load(refs.codes, (*tile.stack_index, tile.outputs, elements), live)
    return triton.unpair(codes) if codes.dtype == jnp.uint16 else lax.bitcast_convert_type(codes, jnp.uint8)


def _load_runs(ref: Ref, tile: Tile, span: pl.Slice, group: int | None) -> jax.Array:
    """From an array with an entry for each group, those of each `shared_run` of `span`."""
    run, groups = shared_run(group, int(span.size)), ref.shape[-1]
    if group is None or run == span.size:
        return _load_column(ref, tile, 0 if group is None else lax.div(span.start, group))
    runs = _coarser(span, run)
    if run == group:
        live = tile.live_outputs[:, None] & inside(runs, groups)[None, :]
        return triton.load(ref, (*tile.stack_index, tile.outputs, runs), live)
    rows, columns = _indices(tile.outputs)[:, None], lax.div(_indices(runs), group // run)[None, :]
    return triton.load(ref, (*tile.stack_index, rows, columns), tile.live_outputs[:, None] & (columns < groups))


def _load_column(ref: Ref, tile: Tile, column: jax.Array | int) -> jax.Array:
    return triton.load(ref, (*tile.stack_index, tile.outputs, jnp.int32(column)), tile.live_outputs)[:, None]


def _encoding(number: Number) -> _Encoding:
    zeros = {"int8": _COUNTING + 128, "int4": _COUNTING + 8}
    return _Encoding(zeros.get(number, 0), 2**14 if number == "fp4" else 1)


def _floats(codes: jax.Array, number: Number) -> jax.Array:
    """A float32 for each input, in the `_encoding` of its number."""
    if number == "fp8":
        return triton.e4m3_to_float(codes, jnp.float32)
    if number == "fp4":
        # The bits go to a float16's sign, lowest exponent bits and highest bit of mantissa. Subnormals agree too.
        words = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int32)
        bits = triton.interleave(words << 28 >> 19, words << 5) & 0x8E00
        return lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16).astype(jnp.float32)
    # With its sign flipped, a two's complement code counts from its lowest number.
    words, sign = codes.astype(jnp.int32), 128
    if number == "int4":
        words, sign = triton.interleave(words & 15, words >> 4), 8
    return lax.bitcast_convert_type(words ^ (_COUNTING_BITS | sign), jnp.float32)


def _scale(stored: jax.Array) -> jax.Array:
    return triton.e4m3_to_float(stored, jnp.float32) if stored.dtype == jnp.uint8 else stored.astype(jnp.float32)


def _coarser(span: pl.Slice, times: int) -> pl.Slice:
    """The same aligned block, in an array with one entry for so many. Triton sees the alignment in the product."""
    size = span.size // times
    return pl.ds(lax.div(span.start, span.size) * size, size)


def _indices(span: pl.Slice) -> jax.Array:
    return span.start + jnp.arange(span.size)

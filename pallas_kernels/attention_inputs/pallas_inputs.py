"""Attention's inputs in one Pallas launch. A program takes a tile of tokens, and a query head or a key and value head.

No program reads the pools, and no two write one address.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.triton import Ref

_WARPS = 4
_TILE_ELEMENTS = 2048  # 16 for each thread


def prepare(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    norm_weights: tuple[jax.Array, jax.Array] | None,
    eps: float,
    angles: jax.Array | None,
    norm_offset: float = 1.0,
    rotary_gain: float = 1.0,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q [T, H, D or more]; k, v [T, Hkv, D]; keys, values [pages, Hkv, D]; pages [T] -> [T, H, D], keys, values."""
    (tokens, key_heads, size), heads = k.shape, q.shape[1]
    # Outside the kernel, XLA computes these once for all heads and layers.
    turns = None if angles is None else (rotary_gain * jnp.cos(angles), rotary_gain * jnp.sin(angles))
    tile = _TILE_ELEMENTS // size
    keys, values, q = triton.launch(
        partial(_prepare, tile=tile, eps=eps, offset=norm_offset),
        name="attention_inputs",
        grid=(heads + key_heads, pl.cdiv(tokens, tile)),
        outputs=[jax.ShapeDtypeStruct(shape, k.dtype) for shape in (keys.shape, values.shape, (tokens, heads, size))],
        aliases={0: 0, 1: 1},
        warps=_WARPS,
        interpret=interpret,
    )((keys, values), pages, q, k, v, norm_weights or (None, None), turns)
    return q, keys, values


def _prepare(
    _aliased_pools: Sequence[Ref],
    pages_ref: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    weight_refs: Sequence[Ref],
    turn_refs: Sequence[Ref] | None,
    keys_ref: Ref,
    values_ref: Ref,
    out_ref: Ref,
    *,
    tile: int,
    eps: float,
    offset: float,
) -> None:
    """[tile, D] of one head. The first H programs of a tile take the queries."""
    tokens, heads, size = out_ref.shape
    rows, features = (pl.program_id(1) * tile + jnp.arange(tile))[:, None], jnp.arange(size)[None, :]
    program, listed = pl.program_id(0), rows < tokens

    def transform(ref: Ref, weight_ref: Ref, head: jax.Array, target: Ref, places: jax.Array, live: jax.Array) -> None:
        """target[places, head] = ref[rows, head], normed and rotated, in the `live` rows."""
        whole = triton.load(ref, (rows, head, features), live).astype(jnp.float32)
        scale = lax.rsqrt((whole * whole).sum(axis=1, keepdims=True) / size + eps)

        def normed(x: jax.Array, columns: jax.Array) -> jax.Array:
            if weight_ref is None:
                return x
            return x * scale * (offset + triton.load(weight_ref, (columns,), columns < size))

        count = 0 if turn_refs is None else turn_refs[0].shape[1]
        triton.store(target, (places, head, features), normed(whole, features), live & (features >= 2 * count))
        if turn_refs is not None:
            # A value cannot be sliced here, so the two halves of the pairs are read again, from the cache.
            pairs = jnp.arange(pl.next_power_of_2(count))[None, :]
            halves, paired = (pairs, count + pairs), live & (pairs < count)
            cos, sin = (triton.load(turn_ref, (rows, pairs), paired) for turn_ref in turn_refs)
            first, second = (normed(triton.load(ref, (rows, head, c), paired).astype(jnp.float32), c) for c in halves)
            triton.store(target, (places, head, halves[0]), first * cos - second * sin, paired)
            triton.store(target, (places, head, halves[1]), second * cos + first * sin, paired)

    @pl.when(program < heads)
    def _() -> None:
        transform(q_ref, weight_refs[0], program, out_ref, rows, listed)

    @pl.when(program >= heads)
    def _() -> None:
        head, pages = program - heads, triton.load(pages_ref, (rows,), listed)
        live = listed & (pages >= 0)
        # The interpreter writes a masked row's old values back, so it must not share a page with a live one.
        pages = jnp.where(live, pages, keys_ref.shape[0])
        transform(k_ref, weight_refs[1], head, keys_ref, pages, live)
        triton.store(values_ref, (pages, head, features), triton.load(v_ref, (rows, head, features), live), live)

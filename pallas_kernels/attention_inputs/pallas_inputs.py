"""Attention's inputs in one Pallas launch. A program takes a tile of tokens, and a query head or a key and value head.

No program reads the pools, and no two write one address.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import e4m3, triton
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
    pools = triton.addressable(keys), triton.addressable(values)
    new_keys, new_values, q = triton.launch(
        partial(_prepare, tile=tile, eps=eps, offset=norm_offset),
        name="attention_inputs",
        grid=(heads + key_heads, pl.cdiv(tokens, tile)),
        outputs=[
            *(jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools),
            jax.ShapeDtypeStruct((tokens, heads, size), k.dtype),
        ],
        aliases={0: 0, 1: 1},
        warps=_WARPS,
        interpret=interpret,
    )(pools, pages, q, k, v, norm_weights or (None, None), turns)
    return q, _as_given(new_keys, keys), _as_given(new_values, values)


def _as_given(pool: jax.Array, given: jax.Array) -> jax.Array:
    """Undoes `triton.addressable`."""
    return lax.bitcast_convert_type(pool, given.dtype).reshape(given.shape)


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
        if target.dtype != ref.dtype:
            # Two FP8 codes may share a word, so a row is stored whole, and each feature fetches the one it turns with.
            row = normed(whole, features)
            if turn_refs is not None:
                is_first, turning = features < count, live & (features < 2 * count)
                others = jnp.where(is_first, features + count, features - count)
                cos, sin = (triton.load(turn, (rows, jnp.minimum(features, others)), turning) for turn in turn_refs)
                other = normed(triton.load(ref, (rows, head, others), turning).astype(jnp.float32), others)
                row = jnp.where(turning, row * cos + jnp.where(is_first, -other, other) * sin, row)
            _store_codes(target, places, head, row, live)
            return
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
        v = triton.load(v_ref, (rows, head, features), live)
        if values_ref.dtype == v.dtype:
            triton.store(values_ref, (pages, head, features), v, live)
        else:
            _store_codes(values_ref, pages, head, v, live)


def _store_codes(pool: Ref, pages: jax.Array, head: jax.Array, x: jax.Array, live: jax.Array) -> None:
    """Whole rows [tile, D], as FP8."""
    codes = e4m3.narrow(x)
    if pool.dtype == jnp.uint16:
        even, odd = jnp.unstack(codes.astype(jnp.uint16).reshape(len(x), -1, 2), axis=2)
        codes = even | (odd << 8)
    triton.store(pool, (pages, head, jnp.arange(pool.shape[2])[None, :]), codes, live)

"""ReplaySSM decode in plain JAX and float32: one loop over the live requests, then one over those with a full ring."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.gated_delta.replay.ring import Ring
from pallas_kernels.gated_delta.xla import _at, _einsum, _put


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_gate: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    ring: Ring,
    slots: jax.Array,
    rows: jax.Array,
    counts: jax.Array,
) -> tuple[jax.Array, jax.Array, Ring]:
    """Shapes as in `replay.decode`."""
    group = v.shape[1] // k.shape[1]
    q_and_k = jnp.stack([q, k], axis=2).astype(jnp.float32)
    values = v.astype(jnp.float32)

    def step(index: jax.Array, carry: tuple[jax.Array, Ring]) -> tuple[jax.Array, Ring]:
        out, ring = carry
        slot, row, count = (_at(x, index) for x in (slots, rows, counts))
        # XLA copies an array unless a flow of data orders each read against each write. So the key and the gate are
        # written before the ring is read, and the update, which is computed from that read, after it.
        ring = ring._replace(
            keys=_append(ring.keys, row, count, _at(k, index)),
            log_gates=_append(ring.log_gates, row, count, _at(log_gate, index)),
        )
        kept, keys, updates = _pending(ring, row, gates=count + 1, entries=count)
        both = _at(q_and_k, index).repeat(group, axis=0)
        recalled = kept * _einsum("hik,hkv->hiv", both, _at(pool, slot))
        recalled += _einsum("hij,hjv->hiv", _einsum("hik,hjk->hij", both, keys), updates)
        update = _at(beta, index)[:, None] * (_at(values, index) - recalled[:, 1])
        result = recalled[:, 0] + (both[:, 0] * both[:, 1]).sum(axis=1, keepdims=True) * update
        return _put(out, index, result), ring._replace(updates=_append(ring.updates, row, count, update))

    out, ring = lax.fori_loop(0, jnp.sum(slots >= 0), step, (jnp.zeros_like(values), ring))
    return out.astype(v.dtype), _flush_full_rows(pool, ring, slots, rows, counts + 1), ring


def flush(
    pool: jax.Array, ring: Ring, row: jax.Array, count: jax.Array, read_slot: jax.Array, write_slot: jax.Array
) -> jax.Array:
    """Shapes as in `replay.flush`."""
    kept, keys, updates = _pending(ring, row, gates=count, entries=count)
    return _put(pool, write_slot, kept * _at(pool, read_slot) + _einsum("hjk,hjv->hkv", keys, updates))


def _flush_full_rows(pool: jax.Array, ring: Ring, slots: jax.Array, rows: jax.Array, counts: jax.Array) -> jax.Array:
    full = (slots >= 0) & (counts == ring.length)
    indices = np.arange(len(slots), dtype=np.int32)
    # The spare column keeps the lookup dependent on the loop when there is one request. XLA would otherwise move the
    # flush's product out of the loop, and compute it at every step.
    table = jnp.pad(jnp.stack([slots, rows, counts]), ((0, 0), (0, 1)))

    def flush_next(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pool, previous = carry
        index = jnp.where(full & (indices > previous), indices, len(slots)).min()
        slot, row, count = (_at(x, index) for x in table)
        return flush(pool, ring, row, count, slot, slot), index

    return lax.fori_loop(0, full.sum(), flush_next, (pool, jnp.int32(-1)))[0]


def _pending(ring: Ring, row: jax.Array, *, gates: jax.Array, entries: jax.Array) -> tuple[jax.Array, ...]:
    """kept [Hv, 1, 1], keys [Hv, length, Dk] and updates [Hv, length, Dv] that take S to kept * S + keys^T updates.

    They cover the first `entries` updates of the row and its first `gates` gates.
    """
    position = np.arange(ring.length)
    # Span j holds the gates from entry j on. Each is summed by itself: a difference of two running sums would lose a
    # weak gate that follows strong ones.
    spans = (position >= np.arange(ring.length + 1)[:, None]) & (position < gates)
    decay = jnp.exp(jnp.where(spans, _at(ring.log_gates, row)[:, None, :], 0).sum(axis=2))[:, :, None]
    live = position[:, None] < entries
    keys, updates = (jnp.where(live, _row_major(_at(x, row)).astype(jnp.float32), 0) for x in (ring.keys, ring.updates))
    return decay[:, :1], keys.repeat(len(updates) // len(keys), axis=0), decay[:, 1:] * updates


def _row_major(x: jax.Array) -> jax.Array:
    """On a GPU, XLA would otherwise transpose the whole ring into the layout that suits a product with one row."""
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _append(array: jax.Array, row: jax.Array, count: jax.Array, entry: jax.Array) -> jax.Array:
    start = (row, 0, count, 0)[: array.ndim]
    return lax.dynamic_update_slice(array, entry[None, :, None], start, allow_negative_indices=False)

"""Chunked SSD in two Pallas kernels.

For one chunk and head, with state S and G, `before` and `after` the products of gates that `decays` gives:

    overlaps = C B^T                                      prepare: once for a group, and parallel over chunks
    O = before * C S + (G * overlaps * dt^T) X            walk: chunk after chunk
    S = before[last] * S + B^T (after * dt * X)

The walk builds G itself. Handing it over would take a [T, heads, 64] array, as large as x or larger, for each layer.
"""

import math

import jax
import jax.numpy as jnp

from pallas_kernels.recurrent.pallas_scan import Chunk, Step, choose_tiling, decays, prepare, walk
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.triton import Ref, fine_dot

# Of the state, in one program of the walk. Each program builds G again, so wider is better until it spills.
_MAX_COLUMNS = {"bfloat16": 32, "float32": 16}


def scan(tokens: Tokens, pool: jax.Array, table: ChunkTable, *, interpret: bool) -> tuple[jax.Array, jax.Array]:
    """c, b [T, groups, N]; x [T, heads, P]; log_gate, dt [T, heads]; pool [slots, heads, N, P] -> like x, pool."""
    c, b, x, _, _ = tokens
    tiling, columns = choose_tiling(table, x.dtype), math.gcd(x.shape[2], _MAX_COLUMNS[x.dtype.name])
    shapes = [(*b.shape[:2], tiling.size)]
    # One product needs no more than 4 warps, and with 8 it spills in float32.
    prepared = prepare(_prepare, tiling._replace(warps=4), (c, b), shapes, name="ssd_prepare", interpret=interpret)
    return walk(_advance, tiling, tokens, prepared, pool, columns=columns, name="ssd_walk", interpret=interpret)


def _prepare(chunk: Chunk, group: jax.Array, c_ref: Ref, b_ref: Ref, overlaps_ref: Ref) -> None:
    """One group of a chunk. Writes overlaps [T, groups, chunk size]."""
    chunk.write(overlaps_ref, group, value=chunk.times_keys(c_ref, b_ref, group))


def _advance(step: Step, tokens: Ref, overlaps_ref: Ref, out_ref: Ref) -> tuple[jax.Array, jax.Array]:
    """Writes O [chunk size, columns]. Returns before[last] and after * dt * X."""
    c_ref, _, x_ref, log_gate_ref, dt_ref = tokens
    chunk, head = step.chunk, step.head
    log_gate, dt, x = chunk.read(log_gate_ref, head), chunk.read(dt_ref, head), chunk.read(x_ref, head, step.columns)
    decay, before, after = decays(log_gate)
    # dt goes with the scores, so that x enters the product as it came and needs no second part.
    scores = decay * chunk.read(overlaps_ref, step.key_head) * dt[None, :]
    out = fine_dot(scores, x, x.dtype) + before[:, None] * step.times_state(c_ref)
    chunk.write(out_ref, head, step.columns, value=out)
    return jnp.exp(log_gate.sum()), (after * dt)[:, None] * x.astype(jnp.float32)

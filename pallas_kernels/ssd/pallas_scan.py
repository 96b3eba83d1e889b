"""Chunked SSD in two Pallas kernels.

For one chunk and head, with state S and G, `before` and `after` the products of gates that `decays` gives:

    overlaps = C B^T                                      prepare: once for a group, and parallel over chunks
    O = before * C S + (G * overlaps * dt^T) X            walk: chunk after chunk
    S = before[last] * S + B^T (after * dt * X)

The walk builds G itself. Handing it over would take a [T, heads, 64] array, as large as x or larger, for each layer.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.recurrent.pallas_scan import Chunk, Step, decays, prepare, walk
from pallas_kernels.recurrent.rule import Tokens
from pallas_kernels.recurrent.table import ChunkTable
from pallas_kernels.tiles import ScanTiles, choose
from pallas_kernels.triton import Ref, fine_dot


def scan(
    tokens: Tokens, pool: jax.Array, table: ChunkTable, *, interpret: bool, tiles: ScanTiles | None = None
) -> tuple[jax.Array, jax.Array]:
    """c, b [T, groups, N]; x [T, heads, P]; log_gate, dt [T, heads]; pool [slots, heads, N, P] -> like x, pool."""
    c, b, x, _, _ = tokens
    tiles = tiles or choose(ScanTiles, "ssd_scan", x.dtype)
    overlaps = jax.ShapeDtypeStruct((*b.shape[:2], tiles.chunk), jnp.float32)
    prepared = prepare(_prepare, tiles, table, (c, b), [overlaps], name="ssd_prepare", interpret=interpret)
    return walk(_advance, tiles, table, tokens, prepared, pool, name="ssd_walk", interpret=interpret)


def _prepare(chunk: Chunk, group: jax.Array, c_ref: Ref, b_ref: Ref, overlaps_ref: Ref) -> None:
    """One group of a chunk. Writes overlaps [T, groups, chunk size]."""
    chunk.write(overlaps_ref, group, value=chunk.times_keys(c_ref, b_ref, group))


def _advance(step: Step, tokens: Ref, overlaps_ref: Ref, out_ref: Ref) -> tuple[jax.Array, jax.Array]:
    """Writes O [chunk size, columns]. Returns before[last] and after * dt * X."""
    _, _, x_ref, log_gate_ref, dt_ref = tokens
    chunk, head = step.chunk, step.head
    log_gate, dt, x = chunk.read(log_gate_ref, head), chunk.read(dt_ref, head), chunk.read(x_ref, head, step.columns)
    decay, before, after = decays(log_gate)
    # dt goes with the scores, so that x enters the product as it came and needs no second part.
    scores = decay * chunk.read(overlaps_ref, step.key_head) * dt[None, :]
    out = fine_dot(scores, x, x.dtype) + before[:, None] * step.queries_times_state()
    chunk.write(out_ref, head, step.columns, value=out)
    return jnp.exp(log_gate.sum()), (after * dt)[:, None] * x.astype(jnp.float32)

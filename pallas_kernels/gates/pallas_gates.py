"""The gates in one Pallas launch. A program takes a tile of tokens and 16 heads through the whole product."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.triton import Ref

_HEADS = triton.MIN_DOT_SIZE
# Below this many tokens, small tiles spread the product over more multiprocessors.
MANY_TOKENS = 2048


def gates(
    x: jax.Array,
    weights: Sequence[jax.Array],
    a_log: jax.Array,
    dt_bias: jax.Array,
    limits: tuple[float, float] | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """x [T, I]; weights [heads, I]; a_log, dt_bias [heads] -> log_gate, step size [T, heads].

    SSD has one weight and `limits`. The gated delta rule has two weights and none.
    """
    tokens, heads = len(x), len(a_log)
    if x.dtype == jnp.float32:  # exact products hold whole operand rows in registers
        tile, depth, stages = 16, 32, 1
    else:
        tile, depth, stages = (64, 128, 3) if tokens >= MANY_TOKENS else (16, 256, 3)
    log_gate, step = triton.launch(
        partial(_gates, limits=limits, tile=tile, depth=depth),
        name="gated_delta_gates" if limits is None else "ssd_gates",
        grid=(pl.cdiv(heads, _HEADS), pl.cdiv(tokens, tile)),
        outputs=[jax.ShapeDtypeStruct((tokens, heads), jnp.float32)] * 2,
        warps=4,
        stages=stages,
        interpret=interpret,
    )(x, weights, a_log, dt_bias)
    return log_gate, step


def _gates(
    x_ref: Ref,
    weight_refs: Sequence[Ref],
    a_log_ref: Ref,
    dt_bias_ref: Ref,
    log_gate_ref: Ref,
    step_ref: Ref,
    *,
    limits: tuple[float, float] | None,
    tile: int,
    depth: int,
) -> None:
    """Writes [tile, 16] of both results, from products that take `depth` inputs at a time."""
    heads, rows = pl.ds(pl.program_id(0) * _HEADS, _HEADS), pl.ds(pl.program_id(1) * tile, tile)
    live_heads = heads.start + jnp.arange(_HEADS) < a_log_ref.shape[0]
    live_rows = rows.start + jnp.arange(tile) < x_ref.shape[0]

    def add_block(block: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        columns = pl.ds(block * depth, depth)
        inside = (columns.start + jnp.arange(depth) < x_ref.shape[1])[None, :]
        x = triton.load(x_ref, (rows, columns), live_rows[:, None] & inside)
        weights = (triton.load(ref, (heads, columns), live_heads[:, None] & inside) for ref in weight_refs)
        return [total + triton.dot(x, weight, transpose_b=True) for total, weight in zip(totals, weights, strict=True)]

    zeros = [jnp.zeros((tile, _HEADS), jnp.float32) for _ in weight_refs]
    first, *others = lax.fori_loop(0, pl.cdiv(x_ref.shape[1], depth), add_block, zeros)
    a_log, dt_bias = (triton.load(ref, (heads,), live_heads)[None, :] for ref in (a_log_ref, dt_bias_ref))
    first += dt_bias
    dt = jnp.maximum(first, 0.0) + jnp.log1p(jnp.exp(-jnp.abs(first)))
    if limits is None:
        step = jax.nn.sigmoid(others[0])
    else:  # by comparison, as a GPU's minimum and maximum would turn NaN into a limit
        dt = step = jnp.where(dt < limits[0], limits[0], jnp.where(dt > limits[1], limits[1], dt))
    live = live_rows[:, None] & live_heads[None, :]
    triton.store(log_gate_ref, (rows, heads), -jnp.exp(a_log) * dt, live)
    triton.store(step_ref, (rows, heads), step, live)

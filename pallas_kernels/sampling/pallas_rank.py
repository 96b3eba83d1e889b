"""Ranking in two Pallas launches. The first reads all logits once, and the second only the blocks that can matter."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.sampling.pallas_blocks import list_blocks, own_tile, per_block, read, tile_grid
from pallas_kernels.sampling.rules import BLOCK, LOWEST, Ranking, from_order, to_order
from pallas_kernels.triton import Ref

_TILE = 32  # blocks


class Summary(NamedTuple):
    """[R, blocks] each."""

    maxima: jax.Array  # the order of the highest logit
    masses: jax.Array  # sum(exp(logit - highest)), or NaN if any logit is not finite


def summarize(logits: jax.Array, *, interpret: bool) -> Summary:
    outputs = per_block(logits, jnp.int32), per_block(logits, jnp.float32)
    launch = partial(triton.launch, name="sampling_summarize", warps=4, interpret=interpret)
    return Summary(*launch(_summarize, grid=tile_grid(logits), outputs=outputs)(logits))


def rank(
    logits: jax.Array, summary: Summary, tokens: jax.Array, counts: jax.Array, num_ranked: int, *, interpret: bool
) -> Ranking:
    """logits [R, V]; tokens, counts [R]. Entries past a row's count are not written."""
    shapes = (len(logits),), (len(logits), num_ranked)
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes for dtype in (jnp.float32, jnp.int32)]
    _, *ranking = triton.launch(
        partial(_rank, interpret=interpret),
        name="sampling_rank",
        grid=(len(logits),),
        outputs=[per_block(logits, jnp.int32), *results],
        warps=8,
        interpret=interpret,
    )(logits, *summary, tokens, counts)
    return Ranking(*ranking)


def _summarize(logits_ref: Ref, maxima_ref: Ref, masses_ref: Ref) -> None:
    row, blocks, tokens = own_tile()
    logits = read(logits_ref, row, tokens)
    maxima = to_order(logits).max(axis=1)
    masses = jnp.where(jnp.abs(logits) < jnp.inf, jnp.exp(logits - from_order(maxima)[:, None]), jnp.nan)
    maxima_ref[row, blocks] = maxima
    masses_ref[row, blocks] = jnp.where(tokens < logits_ref.shape[1], masses, 0).sum(axis=1)


def _rank(
    logits_ref: Ref,
    maxima_ref: Ref,
    masses_ref: Ref,
    tokens_ref: Ref,
    counts_ref: Ref,
    list_ref: Ref,
    normalizers_ref: Ref,
    ranks_ref: Ref,
    top_logits_ref: Ref,
    top_tokens_ref: Ref,
    *,
    interpret: bool,
) -> None:
    """One program for each row."""
    row, last_token = pl.program_id(0), logits_ref.shape[1] - 1
    maxima = maxima_ref[row, :]
    highest = from_order(maxima.max())
    normalizers_ref[row] = highest + jnp.log((masses_ref[row, :] * jnp.exp(from_order(maxima) - highest)).sum())

    own = logits_ref[row, jnp.clip(tokens_ref[row], 0, last_token)]
    higher = list_blocks(list_ref, row, from_order(maxima) > own, interpret=interpret)
    ranks_ref[row] = higher.fold(
        lambda rank, tokens: rank + (read(logits_ref, row, tokens) > own).sum(), jnp.int32(1), tile=_TILE
    )

    def list_next(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """The maxima are those of the tokens that are not listed yet."""
        maxima, previous_order, previous_token = state
        blocks, order = jnp.arange(len(maxima)), maxima.max()
        block = jnp.where(maxima == order, blocks, len(maxima)).min()
        tokens = block * BLOCK + jnp.arange(BLOCK)
        orders = to_order(read(logits_ref, row, tokens))

        def after(order: jax.Array, token: jax.Array) -> jax.Array:
            return (orders < order) | ((orders == order) & (tokens > token))

        token = jnp.where((orders == order) & after(previous_order, previous_token), tokens, last_token).min()
        top_logits_ref[row, index], top_tokens_ref[row, index] = from_order(order), jnp.minimum(token, last_token)
        return jnp.where(blocks == block, jnp.where(after(order, token), orders, LOWEST).max(), maxima), order, token

    count = jnp.minimum(counts_ref[row], top_tokens_ref.shape[1])
    lax.fori_loop(0, count, list_next, (maxima, maxima.max(), jnp.int32(-1)))

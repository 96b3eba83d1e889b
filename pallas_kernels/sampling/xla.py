"""Sampling in plain JAX. A stage is skipped when no row asks for it, by a `cond`, for which a GPU's host must wait."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sampling import noise
from pallas_kernels.sampling.rules import (
    BLOCK,
    LOWEST,
    Ranking,
    Settings,
    Tables,
    adjust,
    first_best,
    from_order,
    temper,
    to_order,
)

_SHORTLIST = 128
_MOST_DIGIT_BITS = 11
# Probabilities are summed as integers, so no sum depends on its order and all devices of a group draw the same token.
_WHOLE = float(2**31)


def draw(logits: jax.Array, settings: Settings, tables: Tables) -> jax.Array:
    settings = jax.tree.map(lambda column: column[:, None], settings)
    is_edited = (settings.adjusted | settings.constrained).any()
    is_random = (settings.temperature > 0).any()

    def in_general() -> jax.Array:
        scores = lax.cond(is_edited, lambda: _edit(logits, settings, tables), lambda: logits)
        return lax.cond(is_random, lambda: _draw(scores, settings), lambda: _argmax(scores))

    # Plain greedy rows go first, because a branch that returns the logits as they are copies them.
    return lax.cond(is_edited | is_random, in_general, lambda: _argmax(logits))


def rank(logits: jax.Array, tokens: jax.Array, counts: jax.Array, num_ranked: int) -> Ranking:
    shape = len(logits), num_ranked
    return Ranking(
        jnp.where(jnp.isfinite(logits).all(axis=1), jax.nn.logsumexp(logits, axis=1), jnp.nan),
        1 + jnp.sum(logits > jnp.take_along_axis(logits, tokens[:, None], axis=1, mode="clip"), axis=1),
        *lax.cond(
            counts.any(),
            lambda: _best(logits, num_ranked),
            lambda: (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)),
        ),
    )


def _argmax(scores: jax.Array) -> jax.Array:
    """First the block and then the token, as a CPU has vector code for a maximum but none for its place."""
    blocks = _in_blocks(scores)
    best = jnp.argmax(blocks.max(axis=2), axis=1)
    return (best * BLOCK + jnp.argmax(blocks[jnp.arange(len(scores)), best], axis=1)).astype(jnp.int32)


def _in_blocks(scores: jax.Array) -> jax.Array:
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, BLOCK)


def _edit(logits: jax.Array, settings: Settings, tables: Tables) -> jax.Array:
    facts, biases = (table.at[settings.row[:, 0]].get(mode="clip") for table in (tables.token_facts, tables.biases))
    bits = (tables.masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1
    return jnp.where(allowed | ~settings.constrained, adjust(logits, facts, biases, settings), -jnp.inf)


def _draw(scores: jax.Array, settings: Settings) -> jax.Array:
    """From a shortlist if that holds all that any row keeps, else from the whole vocabulary."""
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(settings.key[:, 0], impl="threefry2x32"), settings.position[:, 0]
    )
    is_random = settings.temperature > 0

    def from_all() -> jax.Array:
        gumbel = jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[1:], jnp.float32))(keys)
        noisy = _kept(scores, scores, settings) + jnp.where(is_random, gumbel, 0)
        return first_best(noisy, jnp.arange(scores.shape[1]))

    def from_shortlist() -> tuple[jax.Array, jax.Array]:
        best, tokens = _best(scores, _SHORTLIST)
        kept, words = _kept(best, scores, settings), jax.random.key_data(keys)
        noisy = kept + jnp.where(is_random, noise.gumbel((words[:, :1], words[:, 1:]), tokens), 0)
        is_complete = (kept[:, -1:] == -jnp.inf) | ~is_random
        return is_complete.all(), first_best(noisy, tokens)

    if scores.shape[1] <= 8 * _SHORTLIST:
        return from_all()
    truncates = (settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)
    may_fit = ((truncates & (settings.top_k <= _SHORTLIST)) | ~is_random).all()
    fits, drawn = lax.cond(may_fit, from_shortlist, lambda: (False, jnp.zeros(len(scores), jnp.int32)))
    return lax.cond(fits, lambda: drawn, from_all)


def _kept(best: jax.Array, scores: jax.Array, settings: Settings) -> jax.Array:
    """`best` tempered, and -inf where it is dropped. It holds at least the top k of `scores`, in any order."""
    highest = best.max(axis=1, keepdims=True)
    by_count, by_mass = settings.top_k > 0, settings.top_p < 1

    def above(cutoff: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.where(to_order(values) >= cutoff, temper(values, highest, settings), -jnp.inf)

    def counts(_: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return by_count, jnp.ones(best.shape, jnp.uint32), settings.top_k.astype(jnp.uint32)

    def masses(cutoff: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        unit = _WHOLE / jnp.exp(above(cutoff, scores)).sum(axis=1, keepdims=True)
        weights = jnp.exp(above(cutoff, best)) * unit + 0.5
        return by_mass, weights.astype(jnp.uint32), jnp.ceil(settings.top_p * _WHOLE).astype(jnp.uint32)

    def truncate(stage: jax.Array, cutoff: jax.Array) -> jax.Array:
        is_wanted, weights, total = lax.cond(stage == 0, counts, masses, cutoff)
        return jnp.where(is_wanted, jnp.maximum(cutoff, _cutoff(best, weights, total)), cutoff)

    # A loop over the stages that some row wants, so that the search is compiled once.
    stages = jnp.where(by_count.any(), 0, 1), jnp.where(by_mass.any(), 2, 1)
    return above(lax.fori_loop(*stages, truncate, jnp.full(highest.shape, LOWEST, jnp.int32)), best)


def _cutoff(scores: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """The highest order from which on the weights add up to `total`, or LOWEST, [R, 1].

    Each pass finds one digit from a histogram, which is no larger than the row.
    """
    bits = min(_MOST_DIGIT_BITS, max(1, scores.shape[1].bit_length() - 1))
    rows, largest = len(scores), 2**bits - 1

    def add_digit(index: jax.Array, cutoff: jax.Array) -> jax.Array:
        shift = jnp.maximum(32 - bits * (index + 1), 0).astype(jnp.uint32)
        orders = to_order(scores)
        digits = jnp.where(orders >= cutoff, jnp.minimum((orders - cutoff).astype(jnp.uint32) >> shift, largest), 0)
        bins = (digits.astype(jnp.int32) + (jnp.arange(rows)[:, None] << bits)).ravel()  # flat is faster on a CPU
        histogram = jnp.zeros(rows << bits, jnp.uint32)
        histogram = histogram.at[bins].add(weights.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
        enough = lax.cumsum(histogram.reshape(rows, -1), axis=1, reverse=True) >= total
        return cutoff + (enough[:, 1:].sum(axis=1, keepdims=True) << shift.astype(jnp.int32))

    return lax.fori_loop(0, -(-32 // bits), add_digit, jnp.full(total.shape, LOWEST, jnp.int32))


def _best(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """What `lax.top_k` returns, ties included. The best `count` scores lie in the `count` best blocks."""
    rows, vocab_size = scores.shape
    if vocab_size <= count * BLOCK:
        best, tokens = lax.top_k(scores, count)
        return best, tokens
    blocks = _in_blocks(scores)
    chosen = jnp.sort(lax.top_k(from_order(to_order(blocks).max(axis=2)), count)[1], axis=1)
    best, places = lax.top_k(blocks[jnp.arange(rows)[:, None], chosen].reshape(rows, -1), count)
    tokens = jnp.take_along_axis(chosen, places // BLOCK, axis=1) * BLOCK + places % BLOCK
    return best, jnp.minimum(tokens, vocab_size - 1)

"""The arguments of sampling, and the arithmetic on single tokens, which XLA and the kernels share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

IN_PROMPT = 1 << 30
ENDS_REQUEST = 1 << 29
FORBIDDEN = 1 << 28
OUTPUT_COUNT = FORBIDDEN - 1
SCORE_BOUND = 1e30
BLOCK = 128
"""Consecutive tokens. The highest score of a block tells whether any of them can matter."""
LOWEST = -(2**31)
"""No result of `to_order` is lower."""


class Settings(NamedTuple):
    """[R] each."""

    row: jax.Array  # of the token facts and the biases; -1 for padding
    position: jax.Array
    key: jax.Array  # [R, 2] uint32
    temperature: jax.Array  # 0 is greedy
    top_k: jax.Array  # 0 is off
    top_p: jax.Array  # 1 is off
    min_p: jax.Array
    adjusted: jax.Array  # has a bias, a penalty, a minimum length or forbidden tokens
    repetition_penalty: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array
    first_end_position: jax.Array  # before it, tokens that would end the request are masked
    num_likeliest: jax.Array  # how many of the likeliest tokens to list
    constrained: jax.Array  # its row of the masks counts


FLAGS = ("adjusted", "constrained")
FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
"""The fields of `Settings` that are bool, and those that are float32. All others but the key are int32."""


class Tables(NamedTuple):
    """Only rows that are `adjusted` read the first two, and only those that are `constrained` the masks."""

    token_facts: jax.Array  # int32 [any, V]: the count in the output, plus IN_PROMPT, ENDS_REQUEST and FORBIDDEN
    biases: jax.Array  # float32 [any, V]
    masks: jax.Array  # uint32 [R, `mask_words`], with a bit for each token that is allowed


class Ranking(NamedTuple):
    """Of the logits as they came, before any setting."""

    normalizers: jax.Array  # [R]: log(sum(exp(logits))), or NaN if any logit is not finite
    ranks: jax.Array  # [R]: 1 + how many logits are higher than that of the row's token
    top_logits: jax.Array  # [R, num_ranked], highest first, then by token. Zero past the count that the row asked for
    top_tokens: jax.Array


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def adjust(logits: jax.Array, facts: jax.Array, biases: jax.Array, settings: Settings) -> jax.Array:
    """The scores after bias, penalties and forbidden tokens. `settings` broadcast against `logits`."""
    counts = (facts & OUTPUT_COUNT).astype(jnp.float32)
    scores, penalty = logits + biases, settings.repetition_penalty
    repeated = facts & (IN_PROMPT | OUTPUT_COUNT) != 0
    scores = jnp.where(repeated, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= settings.frequency_penalty * counts + jnp.where(counts > 0, settings.presence_penalty, 0)
    too_early = (settings.position < settings.first_end_position) & (facts & ENDS_REQUEST != 0)
    scores = jnp.where(too_early | (facts & FORBIDDEN != 0), -jnp.inf, jnp.clip(scores, -SCORE_BOUND, SCORE_BOUND))
    return jnp.where(settings.adjusted, scores, logits)


def temper(scores: jax.Array, highest: jax.Array, settings: Settings) -> jax.Array:
    """The log of a token's probability over that of the row's best, or -inf where min-p drops the token.

    A greedy row drops all but its best.
    """
    is_random = settings.temperature > 0
    scaled = (scores - highest) / jnp.where(is_random, settings.temperature, 1)
    return jnp.where(scaled >= jnp.where(is_random, jnp.log(settings.min_p), 0), scaled, -jnp.inf)


def first_best(values: jax.Array, tokens: jax.Array) -> jax.Array:
    """The lowest token among those with the highest value, along the last axis. 0 if that is -inf or NaN."""
    highest = values.max(axis=-1, keepdims=True)
    return jnp.where(values < highest, ~LOWEST, jnp.where(highest > -jnp.inf, tokens, 0)).min(axis=-1)


def to_order(scores: jax.Array) -> jax.Array:
    """float32 -> int32 in the same order, so that a search by digits ends on one exact score."""
    return _flip_negative(lax.bitcast_convert_type(scores, jnp.int32))


def from_order(orders: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(_flip_negative(orders), jnp.float32)


def _flip_negative(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ ~LOWEST, bits)

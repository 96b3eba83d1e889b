"""Draws one token per row, on the device. Every setting is an array, so no request causes a compilation.

Each stage is skipped when no row of the step asks for it, and changes nothing in a row that does not.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from pallas_kernels import Backend
from pallas_kernels.rows import write_rows

IN_PROMPT = 1 << 30
ENDS_REQUEST = 1 << 29
FORBIDDEN = 1 << 28
_OUTPUT_COUNT = FORBIDDEN - 1
_LOGIT_BOUND = 1e30


class SamplerState(NamedTuple):
    """Per row. The two tables mean something only in rows that are `adjusted`, and are set at their admission."""

    last_tokens: jax.Array  # [rows]
    token_facts: jax.Array  # [rows, vocabulary]: the count in the output, plus IN_PROMPT, ENDS_REQUEST and FORBIDDEN
    biases: jax.Array  # [rows, vocabulary]


class SamplerInputs(NamedTuple):
    """Per sampled row of a step."""

    row: jax.Array  # -1 for padding
    position: jax.Array
    key: jax.Array  # two uint32
    temperature: jax.Array  # 0 is greedy
    top_k: jax.Array  # 0 is off
    top_p: jax.Array
    min_p: jax.Array
    adjusted: jax.Array  # has a bias, a penalty, a minimum length or forbidden tokens
    repetition_penalty: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array
    first_end_position: jax.Array  # before it, tokens that would end the request are masked
    wants_ranking: jax.Array
    constrained: jax.Array  # its row of the masks counts


class Samples(NamedTuple):
    tokens: jax.Array  # [R]
    finite: jax.Array  # [R]
    logprobs: jax.Array  # [R]
    ranks: jax.Array  # [R]
    top_tokens: jax.Array  # [R, num_ranked]
    top_logprobs: jax.Array


def samples_shapes(rows: int, num_ranked: int) -> Samples:
    integers, flags, floats, ranked_integers, ranked_floats = (
        cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype))
        for shape, dtypes in (((rows,), ("int32", "bool", "float32")), ((rows, num_ranked), ("int32", "float32")))
        for dtype in dtypes
    )
    return Samples(integers, flags, floats, integers, ranked_integers, ranked_floats)


def empty_state(num_rows: int, vocab_size: int) -> SamplerState:
    return SamplerState(
        last_tokens=jnp.zeros(num_rows, jnp.int32),
        token_facts=jnp.zeros((num_rows, vocab_size), jnp.int32),
        biases=jnp.zeros((num_rows, vocab_size), jnp.float32),
    )


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def set_row(state: SamplerState, row: jax.Array, token_facts: jax.Array, biases: jax.Array) -> SamplerState:
    return state._replace(
        token_facts=state.token_facts.at[row].set(token_facts), biases=state.biases.at[row].set(biases)
    )


def sample(
    logits: jax.Array,
    state: SamplerState,
    inputs: SamplerInputs,
    masks: jax.Array,
    num_ranked: int,
    backend: Backend = "xla",
) -> tuple[Samples, SamplerState]:
    """logits: float32 [R, vocabulary]; masks: uint32 [R, `mask_words`], with a bit for each token that is allowed."""
    scores = jax.lax.cond(
        (inputs.adjusted | inputs.constrained).any(),
        lambda: _constrain(_adjust(logits, state, inputs), masks, inputs.constrained),
        lambda: logits,
    )
    greedy = jnp.argmax(scores, axis=1).astype(jnp.int32)
    is_random = inputs.temperature > 0
    tokens = jax.lax.cond(is_random.any(), lambda: jnp.where(is_random, _draw(scores, inputs), greedy), lambda: greedy)

    normalizer = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1, mode="clip")
    top_logits, top_tokens = likeliest(logits, num_ranked, inputs.wants_ranking.any())
    samples = Samples(
        tokens=tokens,
        finite=jnp.isfinite(logits).all(axis=1),
        logprobs=(chosen - normalizer)[:, 0],
        ranks=1 + jnp.sum(logits > chosen, axis=1),
        top_tokens=top_tokens,
        top_logprobs=top_logits - normalizer,
    )
    counted_rows = jnp.where(inputs.adjusted, inputs.row, -1)
    return samples, state._replace(
        last_tokens=write_rows(state.last_tokens, inputs.row, tokens),
        token_facts=state.token_facts.at[counted_rows, tokens].add(1, mode="drop", wrap_negative_indices=False),
    )


def likeliest(logits: jax.Array, count: int, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's highest logits and their tokens, [R, count], or zeros unless `wanted`."""
    return jax.lax.cond(
        wanted,
        lambda: tuple(jax.lax.top_k(logits, count)),
        lambda: (jnp.zeros((len(logits), count), jnp.float32), jnp.zeros((len(logits), count), jnp.int32)),
    )


def _adjust(logits: jax.Array, state: SamplerState, inputs: SamplerInputs) -> jax.Array:
    facts = state.token_facts.at[inputs.row].get(mode="clip")
    counts = facts & _OUTPUT_COUNT
    scores = logits + state.biases.at[inputs.row].get(mode="clip")
    penalty = inputs.repetition_penalty[:, None]
    repeated = facts & (IN_PROMPT | _OUTPUT_COUNT) != 0
    scores = jnp.where(repeated, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= inputs.frequency_penalty[:, None] * counts + inputs.presence_penalty[:, None] * (counts > 0)
    too_early = (inputs.position < inputs.first_end_position)[:, None] & (facts & ENDS_REQUEST != 0)
    scores = jnp.where(too_early | (facts & FORBIDDEN != 0), -jnp.inf, jnp.clip(scores, -_LOGIT_BOUND, _LOGIT_BOUND))
    return jnp.where(inputs.adjusted[:, None], scores, logits)


def _constrain(scores: jax.Array, masks: jax.Array, constrained: jax.Array) -> jax.Array:
    bits = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    allowed = bits.reshape(len(scores), -1)[:, : scores.shape[1]] == 1
    return jnp.where(allowed | ~constrained[:, None], scores, -jnp.inf)


def _draw(scores: jax.Array, inputs: SamplerInputs) -> jax.Array:
    """Temperature, min-p, top-k and top-p, in vLLM's order, then the Gumbel-max draw."""
    temperature = jnp.where(inputs.temperature > 0, inputs.temperature, 1)[:, None]
    scaled = (scores - scores.max(axis=1, keepdims=True)) / temperature
    keep = scaled >= jnp.log(inputs.min_p)[:, None]
    keep = _truncate(scores, keep, inputs.top_k > 0, jnp.ones_like(scores), inputs.top_k)
    mass = jnp.where(keep, jnp.exp(scaled), 0)
    keep = _truncate(scores, keep, inputs.top_p < 1, mass, inputs.top_p * mass.sum(axis=1))

    def noise(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, scores.shape[1:], jnp.float32)

    noisy = jnp.where(keep, scaled + jax.vmap(noise)(inputs.key, inputs.position), -jnp.inf)
    return jnp.argmax(noisy, axis=1).astype(jnp.int32)


def _truncate(scores: jax.Array, keep: jax.Array, active: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """In the active rows, keep only the best scores whose weights add up to `total`, and their ties.

    The lowest score to keep is found bit by bit, in 32 passes, which spares a sort of the vocabulary.
    """

    def search() -> jax.Array:
        top_bit = jnp.uint32(1 << 31)
        bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
        ordered = jnp.where(bits >= top_bit, ~bits, bits | top_bit)

        def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
            raised = threshold | (top_bit >> index.astype(jnp.uint32))
            enough = jnp.where(ordered >= raised[:, None], weights, 0).sum(axis=1) >= total
            return jnp.where(enough, raised, threshold)

        threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros(len(scores), jnp.uint32))
        return keep & (ordered >= jnp.where(active, threshold, 0)[:, None])

    return jax.lax.cond(active.any(), search, lambda: keep)

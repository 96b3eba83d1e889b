"""The log-probabilities of given tokens at given positions of a step. Logits exist for a few positions at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hybridlm.runner.buckets import round_up
from hybridlm.runner.packing import padded
from hybridlm.scheduler import Plan, Query

MAX_TARGETS = 1024


class ScoreInputs(NamedTuple):
    places: jax.Array  # [R], packed tokens of the step
    rows: jax.Array  # [MAX_TARGETS], into `places`
    tokens: jax.Array  # [MAX_TARGETS]


type Target = tuple[Query, int]


class Scores(NamedTuple):
    """`logprobs` is still on the device, and starts with those of `targets`."""

    targets: list[Target]
    logprobs: Any


def score(logits: jax.Array, inputs: ScoreInputs) -> jax.Array:
    """logits: float32 [R, vocabulary]. A row with any that is not finite gives NaN."""
    normalizers = jnp.where(jnp.isfinite(logits).all(axis=1), jax.nn.logsumexp(logits, axis=1), jnp.nan)
    return logits[inputs.rows, inputs.tokens] - normalizers[inputs.rows]


def score_inputs(size: int, places: list[int], rows: list[int], tokens: list[int]) -> ScoreInputs:
    return ScoreInputs(padded(places, size, 0), padded(rows, MAX_TARGETS, 0), padded(tokens, MAX_TARGETS, 0))


def batches(plan: Plan, sizes: list[int]) -> Iterator[tuple[list[Target], ScoreInputs]]:
    """A position with too many targets for one batch comes again in the next."""
    rows: dict[int, int] = {}
    batch: list[tuple[int, Target]] = []

    def finished() -> tuple[list[Target], ScoreInputs]:
        targets, size = [target for _, target in batch], round_up(len(rows), sizes)
        return targets, score_inputs(size, list(rows), [row for row, _ in batch], [token for _, token in targets])

    for place, target in _targets(plan):
        if len(batch) == MAX_TARGETS or (place not in rows and len(rows) == sizes[-1]):
            yield finished()
            rows, batch = {}, []
        batch.append((rows.setdefault(place, len(rows)), target))
    if batch:
        yield finished()


def _targets(plan: Plan) -> Iterator[tuple[int, Target]]:
    start = len(plan.decodes)
    for segment in plan.segments:
        for offset, query in segment.queries:
            for token in query.logprobs:
                yield start + offset, (query, token)
        start += len(segment.tokens)

"""The log-probabilities of given tokens at given positions of a step. Logits exist for a few positions at a time."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hybridlm.runner.buckets import round_up
from hybridlm.runner.packing import padded
from hybridlm.runner.sampler import likeliest
from hybridlm.scheduler import Plan, Query
from pallas_kernels import Backend

MAX_TARGETS = 1024


class ScoreInputs(NamedTuple):
    places: jax.Array  # [R], packed tokens of the step
    rows: jax.Array  # [MAX_TARGETS], into `places`
    tokens: jax.Array  # [MAX_TARGETS]
    ranked_tokens: jax.Array  # [R], the token whose rank is wanted
    wants_likeliest: jax.Array  # []


class ScoreOutputs(NamedTuple):
    logprobs: jax.Array  # [MAX_TARGETS]
    ranks: jax.Array  # [R]
    top_tokens: jax.Array  # [R, num_ranked]
    top_logprobs: jax.Array


class Target(NamedTuple):
    query: Query
    token: int
    place: int
    row: int


class Scores(NamedTuple):
    """`outputs` are still on the device. Their `logprobs` start with those of `targets`."""

    targets: list[Target]
    outputs: Any

    def answer_queries(self) -> None:
        """Waits for the device."""
        logprobs, ranks, top_tokens, top_logprobs = (array.tolist() for array in jax.device_get(self.outputs))
        for (query, token, _, row), logprob in zip(self.targets, logprobs, strict=False):
            if (top := query.top) is not None:
                query.rank = ranks[row]
                query.likeliest = list(zip(top_tokens[row][:top], top_logprobs[row][:top], strict=True))
            query.answer(token, logprob)


def score(logits: jax.Array, inputs: ScoreInputs, num_ranked: int, backend: Backend = "xla") -> ScoreOutputs:
    """logits: float32 [R, vocabulary]. A row with any that is not finite gives NaN."""
    normalizers = jnp.where(jnp.isfinite(logits).all(axis=1), jax.nn.logsumexp(logits, axis=1), jnp.nan)
    ranked = jnp.take_along_axis(logits, inputs.ranked_tokens[:, None], axis=1, mode="clip")
    top_logits, top_tokens = likeliest(logits, num_ranked, inputs.wants_likeliest)
    return ScoreOutputs(
        logprobs=logits[inputs.rows, inputs.tokens] - normalizers[inputs.rows],
        ranks=1 + jnp.sum(logits > ranked, axis=1),
        top_tokens=top_tokens,
        top_logprobs=top_logits - normalizers[:, None],
    )


def score_inputs(size: int, targets: list[Target]) -> ScoreInputs:
    places, ranked_tokens = padded([], size, 0), padded([], size, 0)
    for target in targets:
        places[target.row], ranked_tokens[target.row] = target.place, target.token
    return ScoreInputs(
        places=places,
        rows=padded([target.row for target in targets], MAX_TARGETS, 0),
        tokens=padded([target.token for target in targets], MAX_TARGETS, 0),
        ranked_tokens=ranked_tokens,
        wants_likeliest=np.array(any(target.query.top for target in targets)),  # type: ignore[arg-type]
    )


def batches(plan: Plan, sizes: list[int]) -> Iterator[tuple[list[Target], ScoreInputs]]:
    """A position with too many targets for one batch comes again in the next."""
    rows: dict[Hashable, int] = {}
    batch: list[Target] = []
    for place, query in _queries(plan):
        for token in query.logprobs:
            key = place, None if query.top is None else token  # a row ranks one token
            if len(batch) == MAX_TARGETS or (key not in rows and len(rows) == sizes[-1]):
                yield batch, score_inputs(round_up(len(rows), sizes), batch)
                rows, batch = {}, []
            batch.append(Target(query, token, place, rows.setdefault(key, len(rows))))
    if batch:
        yield batch, score_inputs(round_up(len(rows), sizes), batch)


def _queries(plan: Plan) -> Iterator[tuple[int, Query]]:
    """By place, so that the queries of prompts that share one share its logits too."""
    start = len(plan.decodes)
    for segment in plan.segments:
        for offset, query in sorted(segment.queries, key=lambda pair: pair[0]):
            yield start + offset, query
        start += len(segment.tokens)

"""The log-probabilities of given tokens at given positions of a step. Logits exist for a few positions at a time."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from hybridlm.runner.buckets import round_up
from hybridlm.runner.packing import padded
from hybridlm.scheduler import Plan, Query
from pallas_kernels import Backend, sampling

MAX_TARGETS = 1024


class ScoreInputs(NamedTuple):
    places: jax.Array  # [R], packed tokens of the step
    rows: jax.Array  # [MAX_TARGETS], into `places`
    tokens: jax.Array  # [MAX_TARGETS]
    ranked_tokens: jax.Array  # [R], the token whose rank is wanted
    num_likeliest: jax.Array  # [R]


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
    normalizers, ranks, top_logits, top_tokens = sampling.rank(
        logits, inputs.ranked_tokens, inputs.num_likeliest, num_ranked=num_ranked, backend=backend
    )
    return ScoreOutputs(
        logprobs=logits[inputs.rows, inputs.tokens] - normalizers[inputs.rows],
        ranks=ranks,
        top_tokens=top_tokens,
        top_logprobs=top_logits - normalizers[:, None],
    )


def score_inputs(size: int, targets: list[Target]) -> ScoreInputs:
    places, ranked_tokens, num_likeliest = (padded([], size, 0) for _ in range(3))
    for target in targets:
        places[target.row], ranked_tokens[target.row] = target.place, target.token
        if top := target.query.top:
            num_likeliest[target.row] = max(num_likeliest[target.row], top)
    return ScoreInputs(
        places=places,
        rows=padded([target.row for target in targets], MAX_TARGETS, 0),
        tokens=padded([target.token for target in targets], MAX_TARGETS, 0),
        ranked_tokens=ranked_tokens,
        num_likeliest=num_likeliest,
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

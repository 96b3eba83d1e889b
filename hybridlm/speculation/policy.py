"""Chooses how many of each sequence's drafts a step verifies, down to none, for the most tokens in a given time.

Costs are estimated and never timed, so the same requests take the same steps in every run.
"""

from bisect import bisect_left
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Self

from hybridlm.scheduler.plan import FROM_DRAFT_LAYER
from hybridlm.speculation.sources import Proposal


class Costs(NamedTuple):
    """In plain steps of one row."""

    per_token: float
    """Of each further token in a step, padding included."""
    verification: float
    """The host waits for such a step before it plans the next, and one more program commits it."""
    draft: float
    """One pass through the draft layer and the head."""

    @classmethod
    def estimate(
        cls, parameters: int, draft_parameters: int, *, on_gpu: bool, stored_shares: tuple[float, float] = (1, 1)
    ) -> Self:
        """`draft_parameters` are those of the draft layer and the head.

        A step reads its weights once, whatever its tokens. Starting one costs about as much as reading `overhead`
        more. The CPU's figures come from `benchmarks.speculation`, and the GPU's are from an H100's roofline.
        A GPU reads narrow weights faster, and takes as long for a token's arithmetic. `stored_shares` has, for each
        count, the bytes that its weights take over those of wide ones.
        """
        overhead, tokens_per_read = (150e6, 128) if on_gpu else (2e6, 5)
        share, draft_share = stored_shares if on_gpu else (1, 1)
        step, draft = share * parameters + overhead, draft_share * draft_parameters + overhead / 4
        return cls(parameters / step / tokens_per_read, 0.1 + overhead / step / 2, draft / step)

    def of_step(self, tokens: int) -> float:
        return 1 + self.per_token * (tokens - 1)

    def of_runs(self, tokens: int, rows: int, passes: int) -> float:
        return self.of_step(tokens) + self.verification + passes * self.draft * self.of_step(rows)


class Sizes(NamedTuple):
    """Of the programs that are compiled."""

    verifying: list[int]
    """The tokens that a step with drafts is padded to."""
    most_rows: int
    """That the source can draft for."""


def choose_lengths(proposals: list[Proposal], most_drafts: int, costs: Costs, sizes: Sizes) -> list[int]:
    """For each proposal, and at most `most_drafts` in all. The likeliest drafts fill the size that does best."""
    rows = len(proposals)
    # Each with the chance that it is accepted, and the passes through the draft layer that it takes.
    drafts = sorted(
        (
            (chance, -index, row, index + 1 if token == FROM_DRAFT_LAYER else 0)
            for row, (tokens, chances) in enumerate(proposals)
            for index, (token, chance) in enumerate(zip(tokens, accumulate(chances, mul), strict=True))
        ),
        reverse=True,
    )
    # The plain step counts without its padding, or useless drafts could win by fitting a smaller program.
    best_rate, best = rows / costs.of_step(rows), drafts[:0]
    for passes in sorted({draft[3] for draft in drafts}):
        within = [draft for draft in drafts if draft[3] <= passes][:most_drafts]
        expected = list(accumulate((draft[0] for draft in within), initial=float(rows)))
        for size in sizes.verifying[bisect_left(sizes.verifying, rows + 1) :]:
            count = min(size - rows, len(within))
            rate = expected[count] / costs.of_runs(size, rows, passes)
            if count and rate > best_rate:
                best_rate, best = rate, within[:count]
    lengths = [0] * rows
    for draft in best:
        lengths[draft[2]] += 1
    return lengths

"""The log-probabilities of a prompt's own tokens. The logits at each position give the entry of the next."""

from collections.abc import Callable
from functools import cached_property

from hybridlm.outputs import Logprob, ranked_entry
from hybridlm.scheduler import Query


class PromptScores:
    """A request's completions share its queries, so whichever passes a position first answers it for all."""

    def __init__(self, token_ids: list[int], start: int, top: int, token_text: Callable[[int], str | None]) -> None:
        self._length = len(token_ids)
        self._token_text = token_text
        self.queries = [Query.ranking(token, top) for token in token_ids[max(start, 1) :]]

    @cached_property
    def entries(self) -> list[dict[int, Logprob] | None]:
        """Once every query is answered. They no longer change then, so any thread may read them."""
        entries: list[dict[int, Logprob] | None] = [None] * (self._length - len(self.queries))
        for query in self.queries:
            ((token, logprob),) = query.logprobs.items()
            entries.append(ranked_entry(token, logprob, query.rank, query.likeliest, self._token_text))
        return entries

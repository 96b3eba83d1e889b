"""The log-probabilities of tokens that the caller names: those of the prompt, or of candidates that follow it."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from hybridlm.inputs.images import ImageSpan
from hybridlm.outputs import CandidateScore, Logprob, ranked_entry
from hybridlm.scheduler import Query


class PromptScores:
    """The logits at each position give the entry of the next token.

    A request's sequences share the queries, so whichever passes a position first answers it for all.
    """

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


class CandidateTrie:
    """Each inner node is one query: the log-probabilities, at one position, of all the tokens that follow it.

    A `stem` is what lies between the prompt and the candidates, as cache keys. It has `images`, and is not scored.
    """

    def __init__(
        self, candidates: list[list[int]], stem: Iterable[int] = (), images: tuple[ImageSpan, ...] = ()
    ) -> None:
        self.stem = list(stem)
        self.images = images
        self._candidates = candidates
        root = Query()
        children: dict[tuple[Query, int], Query] = {}
        self._paths: list[list[Query]] = []
        for candidate in candidates:
            path = [root]
            for token in candidate[:-1]:
                path.append(children.setdefault((path[-1], token), Query()))
            for query, token in zip(path, candidate, strict=True):
                query.logprobs[token] = math.nan
            self._paths.append(path)
        self._parents = {query for query, _ in children}
        self.num_tokens = len(children)
        """Those that run after the stem."""
        self.num_branches = len({path[-1] for path in self._paths} - self._parents)

    def branches(self) -> list[tuple[list[int], list[Query]]]:
        """The tokens and the queries of each path to a deepest inner node. A candidate's last token never runs."""
        deepest = {path[-1]: (each[:-1], [*path]) for path, each in zip(self._paths, self._candidates, strict=True)}
        return [branch for query, branch in deepest.items() if query not in self._parents]

    def scores(self) -> list[CandidateScore]:
        """Once every query is answered."""
        scores = []
        for candidate, path in zip(self._candidates, self._paths, strict=True):
            logprobs = [query.logprobs[token] for query, token in zip(path, candidate, strict=True)]
            scores.append(CandidateScore(math.fsum(logprobs), list(candidate), logprobs))
        return scores

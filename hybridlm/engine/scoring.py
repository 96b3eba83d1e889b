"""A call to score candidates, as one tree of prefills.

The candidates form a trie. Each of its inner nodes is one query: the log-probabilities, at one position, of all the
tokens that follow it. Only the paths that end at a deepest inner node run, so a candidate's last token never does.
"""

import math

from hybridlm.engine.job import Job, Strand
from hybridlm.inputs import TokenizedPrompt
from hybridlm.outputs import CandidateScore
from hybridlm.scheduler import Query


class ScoreRequest(Job):
    def __init__(
        self, request_id: str, prompt: TokenizedPrompt, candidates: list[list[int]], *, share_prefixes: bool
    ) -> None:
        super().__init__(request_id, prompt, share_prefixes=share_prefixes)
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
        parents = {query for query, _ in children}
        deepest = {path[-1]: (path, c[:-1]) for path, c in zip(self._paths, candidates, strict=True)}
        self.strands = [
            Strand(
                self.new_sequence(inputs, max_length=len(prompt.token_ids) + len(path), queries=[*path], draws=False)
            )
            for query, (path, inputs) in deepest.items()
            if query not in parents
        ]
        self.num_unfinished = len(self.strands)

    @property
    def succeeded(self) -> bool:
        """False after an abort, and after logits that were not finite."""
        return all(strand.finish_reason == "length" for strand in self.strands)

    def scores(self) -> list[CandidateScore]:
        if not self.succeeded:
            raise RuntimeError("The candidates were not scored: the model's logits are not finite, or a step failed.")
        scores = []
        for candidate, path in zip(self._candidates, self._paths, strict=True):
            logprobs = [query.logprobs[token] for query, token in zip(path, candidate, strict=True)]
            scores.append(CandidateScore(math.fsum(logprobs), list(candidate), logprobs))
        return scores

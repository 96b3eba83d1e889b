"""The sequences of a request that scores: one for each branch of its tries, made a few tries at a time.

A decision may have a hundred thousand branches. Queueing them at once would stall the engine, and put every later
request behind all of them.
"""

from collections import deque
from collections.abc import Callable
from itertools import pairwise, takewhile
from operator import eq

from hybridlm.engine.scoring import CandidateTrie
from hybridlm.inputs import TokenizedPrompt
from hybridlm.scheduler import Query, Sequence

MIN_QUEUED = 512
"""A request queues a further trie whenever it has fewer open branches than this, or than twice `max_num_seqs`."""


class Branches:
    """`new_sequence` takes the fields that differ between branches. A trie that is listed twice runs once."""

    def __init__(
        self,
        tries: list[CandidateTrie],
        prompt: TokenizedPrompt,
        new_sequence: Callable[..., Sequence],
        max_num_seqs: int,
    ) -> None:
        self._prompt = prompt
        self._new_sequence = new_sequence
        self._queued = max(MIN_QUEUED, 2 * max_num_seqs)
        depth_first = sorted(dict.fromkeys(tries), key=lambda trie: trie.stem)
        self._later = deque((self._branch(trie, [], []), trie) for trie in depth_first)
        self.count = sum(trie.num_branches for trie in depth_first)
        shared = sum(sum(takewhile(bool, map(eq, one.stem, other.stem))) for one, other in pairwise(depth_first))
        self.num_tokens = sum(len(trie.stem) + trie.num_tokens for trie in depth_first) - shared
        """The distinct ones after the prompt."""

    @property
    def heralds(self) -> list[Sequence]:
        """One for each trie that has no branches yet. It never runs, but shows the cache where the trie forks off."""
        return [herald for herald, _ in self._later]

    def unfold(self, num_open: int) -> tuple[list[Sequence], list[Sequence]]:
        """The branches of the next tries, if there is room for them, and the heralds that they replace."""
        branches: list[Sequence] = []
        heralds = []
        while self._later and num_open + len(branches) < self._queued:
            herald, trie = self._later.popleft()
            heralds.append(herald)
            branches += [self._branch(trie, *branch) for branch in trie.branches()]
        return branches, heralds

    def give_up(self) -> list[Sequence]:
        """No further trie will unfold. Returns the heralds that were left."""
        heralds, self._later = self.heralds, deque()
        return heralds

    def _branch(self, trie: CandidateTrie, tokens: list[int], queries: list[Query]) -> Sequence:
        tail, images = trie.stem + tokens, self._prompt.images + trie.images
        max_length = len(self._prompt.token_ids) + len(tail) + 1
        return self._new_sequence(max_length=max_length, tail=tail, queries=queries, images=images, draws=False)

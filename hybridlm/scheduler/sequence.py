"""A sequence is one completion of a request, or one branch of the candidates that it scores."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hybridlm.cache import ZERO_SLOT, Node
from hybridlm.cache.allocators import Keys
from hybridlm.cache.image_embeddings import Embedding
from hybridlm.inputs.images import ImageSpan
from hybridlm.outputs import FinishReason, Logprob, MissReason
from hybridlm.scheduler.image_layout import rotary_shift


@dataclass(eq=False, slots=True)
class Query:
    """The log-probabilities that are wanted at one position. Sequences that pass through it share it."""

    logprobs: dict[int, float] = field(default_factory=dict)
    """By token, and NaN until known."""
    planned: bool = False
    """A step has it. It stays so once answered."""
    top: int | None = None
    """If set, it has one token, and also wants that token's `rank` and this many of the `likeliest`."""
    rank: int = 0
    likeliest: Many[tuple[int, float]] = ()

    @classmethod
    def ranking(cls, token: int, top: int) -> Self:
        return cls({token: math.nan}, top=top)

    def answer(self, token: int, logprob: float) -> None:
        """After logits that were not finite, it is open again."""
        self.logprobs[token] = logprob
        self.planned = math.isfinite(logprob)

    @property
    def answered(self) -> bool:
        """All its tokens get their answers from the same logits."""
        return math.isfinite(next(iter(self.logprobs.values())))


@dataclass(eq=False, slots=True)
class Miss:
    """The first prompt token that was computed for a request, and why. The request's sequences share it."""

    position: int | None = None
    cause: MissReason | None = None


@dataclass(eq=False, slots=True)
class Cost:
    """A request's part of the engine's `prefill_tokens`. Its sequences share it."""

    prefill_tokens: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt's cache keys, then the output so far. Sequences may share the list until they get a seat."""
    max_length: int
    computed: NDArray[np.bool_]
    """Per prompt token, whether it was run through the model for this request. A request's completions share it."""
    checkpoints: tuple[int, ...] = ()
    boundary: int | None = None
    """The end of what the next request of this conversation is expected to repeat."""
    cache_salt: str | None = None
    has_siblings: bool = False
    private: bool = False
    """Shares nothing and leaves nothing in the cache."""
    images: tuple[ImageSpan, ...] = ()
    queries: list[Query] = field(default_factory=list)
    """For consecutive positions, up to the last whose logits draw no token.

    Siblings share the list, and it is emptied once all are answered.
    """
    prompt_keys: Keys = field(default_factory=lambda: np.empty(0, np.int64))
    """Its first tokens as an array that it shares with its siblings, so that not each converts a long prompt."""
    tail: list[int] = field(default_factory=list)
    """What follows `tokens` in a branch, until it gets a seat. So branches that wait hold no copy of their prompt."""
    draws: bool = True
    """False in a sequence that only scores, and ends with its prefill."""
    miss: Miss = field(default_factory=Miss)
    cost: Cost = field(default_factory=Cost)
    seat: "Seat | None" = None
    leaf: Node = field(init=False)
    """Ends the path of all tokens but the last, as of queueing. The last is left to compute, for its logits.

    It moves on when the answer so far is put in the tree.
    """
    boundary_node: Node | None = field(default=None, init=False)
    rotary_shift: int = field(init=False)
    """From the index of an output token to its rotary position."""
    first_query: int = field(init=False)
    """The position of `queries[0]`."""

    # The answer so far, which the engine keeps and the scheduler never reads.
    index: int = 0
    """Its place among the completions of its request."""
    answer: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    logprobs: list[dict[int, Logprob]] | None = None
    """If the request asks for them. A delta takes its own out of this list."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    hides_last_token: bool = False
    """It is an end token, which is no part of the text."""

    # What the caller's thread has read of the answer.
    num_read: int = 0
    text: str = ""
    """Of those tokens, unless deltas have taken it."""

    def __post_init__(self) -> None:
        self.first_query = self.length - self.draws - len(self.queries)
        self.rotary_shift = rotary_shift(self.images)

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.tail)

    @property
    def longest_hit(self) -> int:
        """A hit gives no logits, so it leaves the prompt's last token to compute, and all from the first query on."""
        prompt_end = len(self.computed) - 1
        return min(self.first_query, prompt_end) if self.queries else prompt_end

    def keys(self) -> Keys:
        return np.concatenate([self.prompt_keys, np.array(self.tokens[len(self.prompt_keys) :] + self.tail, np.int64)])

    def open_queries(self, start: int, end: int) -> Iterator[tuple[int, Query]]:
        """With their positions, from `start` up to `end`."""
        first = self.first_query
        for position in range(max(start, first), min(end, first + len(self.queries))):
            if not self.queries[position - first].planned:
                yield position, self.queries[position - first]

    def within_reach(self, nodes: list[Node]) -> list[Node]:
        """Those of a path to whose states it may skip: a hit gives no logits for the tokens that it covers."""
        # Queries are planned in order. One that opens again is found by `accept_scores`, and the sequence starts over.
        num_planned = bisect_left(self.queries, True, key=lambda query: not query.planned)
        if num_planned == len(self.queries):
            return nodes
        return [node for node in nodes if node.end <= self.first_query + num_planned]


@dataclass(eq=False, slots=True)
class Seat:
    """What a sequence holds from admission until it ends or is preempted."""

    sequence: Sequence
    row: int
    """Its row in the device's page table and sampling tables."""
    node: Node
    """During prefill, the node at whose end it stands."""
    pages: list[int]
    """The pages of the tokens after the sequence's leaf."""
    duplicate_pages: list[int] = field(default_factory=list)
    """Pages that its row still reads, for tokens that the tree has other pages for."""
    embeddings: dict[ImageSpan, Embedding] = field(default_factory=dict)
    """During prefill, for the images that it may have to compute."""
    prefilling: bool = True
    position: int = 0
    """How many tokens its state has consumed, once the planned steps have run."""
    slot: int = ZERO_SLOT
    ring_count: int = 0
    """How many of those are in its row's ring and not yet in `slot`. Nothing on the device holds this count, so a
    new seat cannot see an old ring."""
    ring_row: int = 0
    draft_pages: list[int] = field(default_factory=list)
    """For the drafts in flight. `position`, `ring_count` and `pages` count a draft only once it is confirmed."""
    quiet_tokens: int = 0
    """So many more tokens need only be appended, unless they are end tokens. The engine sets it. It drops to 0 when
    the seat is given up, and when the sequence gets a leaf that its next token has to verify."""

    @property
    def current(self) -> bool:
        """False once given up. A result that arrives for such a seat is dropped."""
        return self.sequence.seat is self

    @property
    def awaits_token(self) -> bool:
        return self.position >= len(self.sequence.tokens)

    def next_node(self, node: Node) -> Node | None:
        """What follows `node` on the sequence's path, or None if only its last token is left."""
        return None if node is self.sequence.leaf else node.children[self.sequence.tokens[node.end]]

    def remaining_path(self) -> list[Node]:
        return self.sequence.leaf.path(after=self.position)

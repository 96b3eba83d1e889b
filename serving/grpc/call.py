"""One call, as its handler sees it: the updates that it has yet to send."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from grpc import StatusCode

from hybridlm import CompletionOutput
from hybridlm.engine import Budget, Job
from serving.deltas import join_deltas
from serving.grpc.errors import Refusal
from serving.grpc.progress import Update

_MAX_JOINED_TOKENS = 1024  # keeps a response with log-probabilities under the 4 MiB that clients take by default
_MAX_UNREAD_BYTES = 64 << 20
_DELTA_BYTES, _LOGPROB_BYTES = 400, 130  # about what the Python objects take


class Call[J: Job]:
    """The engine never waits for a reader. What a slow one has not read waits here, up to a limit."""

    def __init__(self, request_ids: list[str], abort: Callable[[list[J]], None]) -> None:
        self.request_ids = request_ids
        self.requests: list[J] = []
        """Empty until all are tokenized. Until one has finished, only its prompt and settings may be read here."""
        self.aborted_early: set[str] = set()
        self.num_unfinished = len(request_ids)
        self.abandoned = False
        self.budget = Budget()
        """For building the requests, in the lane that the call is in."""
        self._abort = abort
        self._unread: deque[Update] = deque()
        self._unread_bytes = 0
        self._failure: Refusal | None = None
        self._news = asyncio.Event()

    def receive(self, update: Update) -> None:
        if self._failure is not None:
            return
        self._unread_bytes += _size(update)
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self._unread.clear()
            self._abort(self.requests)
            behind = f"The client reads too slowly: over {_MAX_UNREAD_BYTES >> 20} MiB of its answer piled up."
            self.fail(Refusal(StatusCode.RESOURCE_EXHAUSTED, behind))
            return
        self._unread.append(update)
        self.num_unfinished -= update.finished
        self._news.set()

    def end_unbuilt(self, num_completions: list[int]) -> None:
        """All its requests were aborted while they were being built. `requests` stays empty."""
        for index, count in enumerate(num_completions):
            deltas = [CompletionOutput(each, "", [], 0.0, None, "abort", None) for each in range(count)]
            self.receive(Update(index, deltas, True, 0))

    def prompt_token_ids(self, index: int) -> list[int]:
        return self.requests[index].prompt.token_ids if self.requests else []

    def fail(self, failure: Refusal) -> None:
        self._failure = failure
        self._news.set()

    async def updates(self) -> AsyncIterator[Update]:
        """Until every request has finished. Updates that have piled up come joined."""
        while self.num_unfinished or self._unread:
            if self._unread:
                for update in self._take_joined():
                    yield update
            elif self._failure is not None:
                raise self._failure
            else:
                self._news.clear()
                await self._news.wait()

    def _take_joined(self) -> list[Update]:
        if len(self._unread) == 1:
            return [self._take()]
        last: dict[int, Update] = {}
        joined: dict[int, dict[int, CompletionOutput]] = {}
        tokens = 0
        while self._unread and tokens < _MAX_JOINED_TOKENS:
            update = self._take()
            last[update.index] = update
            join_deltas(joined.setdefault(update.index, {}), update.deltas)
            tokens += len(update.deltas)
        for index, update in last.items():
            update.deltas = list(joined[index].values())
        return list(last.values())

    def _take(self) -> Update:
        self._unread_bytes -= _size(self._unread[0])
        return self._unread.popleft()


def _size(update: Update) -> int:
    return sum(_DELTA_BYTES + _LOGPROB_BYTES * sum(map(len, delta.logprobs or ())) for delta in update.deltas)

"""One generating call, as its handler sees it: the updates that it has yet to send."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from hybridlm import CompletionOutput
from hybridlm.request import Request
from serving.deltas import join_deltas
from serving.server.errors import Refusal
from serving.server.progress import Update

_MAX_JOINED_TOKENS = 1024  # keeps a response with log-probabilities under the 4 MiB that clients take by default


class Call:
    """The engine never waits for a reader. What a slow one has not read waits here, which is its answer at most."""

    def __init__(self, request_ids: list[str]) -> None:
        self.request_ids = request_ids
        self.requests: list[Request] = []
        """Empty until all are tokenized. Only their prompts and settings may be read outside the engine's thread."""
        self.aborted_early: set[str] = set()
        self.num_unfinished = len(request_ids)
        self._unread: deque[Update] = deque()
        self._failure: Refusal | None = None
        self._news = asyncio.Event()

    def receive(self, update: Update) -> None:
        self._unread.append(update)
        self.num_unfinished -= update.finished
        self._news.set()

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
            return [self._unread.popleft()]
        last: dict[int, Update] = {}
        joined: dict[int, dict[int, CompletionOutput]] = {}
        tokens = 0
        while self._unread and tokens < _MAX_JOINED_TOKENS:
            update = self._unread.popleft()
            last[update.index] = update
            join_deltas(joined.setdefault(update.index, {}), update.deltas)
            tokens += len(update.deltas)
        for index, update in last.items():
            update.deltas = list(joined[index].values())
        return list(last.values())

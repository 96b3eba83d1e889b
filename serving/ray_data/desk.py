"""Lets a dataset stream from the driver, which Ray Data has no source for.

The driver leaves a few batches at a desk, under the tickets 0, 1, 2 ..., and the dataset's rows are those tickets. Ray
runs a task again if its process dies, and takes for granted that it yields the same. A count does, where a queue would
not. Nothing here imports the engine, so these processes stay small.
"""

import asyncio
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata


class Desk:
    """An actor. A batch is a reference in a list, or Ray would fetch it."""

    def __init__(self) -> None:
        self._batches: dict[int, list[Any]] = {}
        self._attempts: dict[int, int] = {}
        self._num_tickets = 0
        self._is_closed = False
        self._changed = asyncio.Condition()

    async def add(self, batch: list[Any]) -> None:
        self._batches[self._num_tickets] = batch
        async with self._changed:
            self._num_tickets += 1
            self._changed.notify_all()

    async def close(self) -> None:
        async with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    async def has(self, ticket: int) -> bool:
        """Waits until that is known."""
        async with self._changed:
            await self._changed.wait_for(lambda: ticket < self._num_tickets or self._is_closed)
            return ticket < self._num_tickets

    async def take(self, ticket: int) -> tuple[list[Any], int]:
        """The batch, or nothing if it has been answered, and how many workers took it before."""
        if ticket not in self._batches:
            return [], 0
        earlier = self._attempts.get(ticket, 0)
        self._attempts[ticket] = earlier + 1
        return self._batches[ticket], earlier

    async def forget(self, ticket: int) -> None:
        del self._batches[ticket], self._attempts[ticket]


class Tickets(Datasource):
    """One block of one row for each batch."""

    def __init__(self, desk: Any) -> None:
        super().__init__()
        self._desk = desk

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        desk = self._desk

        def read() -> Iterator[pa.Table]:
            for ticket in count():
                if not ray.get(desk.has.remote(ticket)):
                    return
                yield pa.table({"ticket": [ticket]})

        return [ReadTask(read, BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None))]

"""The threads that turn prompts into requests. Work waits only behind work of about its own cost."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_SHORT_MESSAGE_BYTES = 32 << 10
_MESSAGE_BYTES_PER_SECOND = 10e6
# Enough for a screenshot or a usual schema, for a few phone photos or a huge schema, and for anything.
_GRADED_SECONDS = (0.2, 2.5, math.inf)


class Lane(NamedTuple):
    threads: ThreadPoolExecutor
    seconds: float
    """What a call may spend here on images and constraints, before it has to move to a slower lane."""


class Lanes:
    """Each lane has two threads or more, and a call uses one, so no single call can block a lane."""

    def __init__(self) -> None:
        many = min(8, max(2, (os.cpu_count() or 1) // 2))
        self._short = Lane(ThreadPoolExecutor(2, "tokenize"), math.inf)
        self._long = Lane(ThreadPoolExecutor(many, "tokenize-long"), math.inf)
        self._graded = [Lane(ThreadPoolExecutor(many, f"build-{seconds}"), seconds) for seconds in _GRADED_SECONDS]

    def first(self, message_bytes: int, *, slow_to_build: bool) -> Lane:
        if slow_to_build:
            return self.allowing(message_bytes / _MESSAGE_BYTES_PER_SECOND)
        return self._short if message_bytes <= _SHORT_MESSAGE_BYTES else self._long

    def allowing(self, seconds: float) -> Lane:
        return next(lane for lane in self._graded if seconds <= lane.seconds)

    def shut_down(self) -> None:
        for lane in (self._short, self._long, *self._graded):
            lane.threads.shutdown(wait=False)

"""Keeps Ctrl-C out of the middle of a change to the engine's state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    def __init__(self) -> None:
        self._deferring = False  # only the main thread touches it

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Deliver a SIGINT that arrives inside the block when the outermost block ends."""
        is_outermost = threading.current_thread() is threading.main_thread() and not self._deferring
        if not is_outermost or not callable(handler := signal.getsignal(signal.SIGINT)):
            yield  # an outer block defers it, or no Python handler will run here
            return
        frames: list[FrameType | None] = []
        signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            signal.signal(signal.SIGINT, handler)
            if frames:
                handler(signal.SIGINT, frames[0])

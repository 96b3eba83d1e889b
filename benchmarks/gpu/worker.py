"""Measure candidates in another process, as a bad one can abort the compiler, hang, or spoil the CUDA context."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class Rejected(Exception):
    """A candidate cannot be used. A trial raises it only if the process is still sound."""


class Worker:
    """Calls `open_trial()(candidate)`. The process is kept, with the trial's arrays, until a candidate ends it."""

    def __init__(self, open_trial: Callable[[], Callable[[Any], float]], timeout: float) -> None:
        self._open_trial, self._timeout = open_trial, timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def __call__(self, candidate: Any) -> float:
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(candidate)
            if not connection.poll(self._timeout):
                self.close()
                raise Rejected(f"gave no result in {self._timeout:g} s")
            reply: float | Rejected = connection.recv()
        except (EOFError, ConnectionError):
            process.join(self._timeout)
            self.close()
            raise Rejected(f"ended its process with status {process.exitcode}") from None
        if isinstance(reply, Rejected):
            raise reply
        return reply

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._open_trial, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _serve(open_trial: Callable[[], Callable[[Any], float]], connection: Connection) -> None:
    trial = open_trial()
    while True:
        candidate = connection.recv()
        try:
            connection.send(trial(candidate))
        except Rejected as rejection:
            connection.send(rejection)

"""The process that measures. Only another process can stop a compilation or a hung kernel, and free the card."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import Machine, Part, Stage
from benchmarks.gpu.rows import Row

ROOT = Path(__file__).resolve().parents[2]
# The read ends only if the command's process dies with no chance to clean up. The guard then ends its own group.
_GUARD = 'read line; rm -rf "$0"; kill -s KILL 0'


class Failed(Exception):
    """A part, or the start of its process, went wrong. The process must not be used again."""


class Child:
    """Runs the parts that `catalogue.open_stage(arguments, stage)` offers, where `catalogue` names a module.

    The methods take a time on the monotonic clock. Those that wait for an answer raise TimeoutError when it comes.
    """

    def __init__(self, catalogue: str, arguments: Namespace, stage: str) -> None:
        self.stage = stage
        self._scratch = tempfile.mkdtemp(prefix="gpu-check-")
        # Whatever the child starts, such as pytest or the peer, joins the guard's process group.
        self._guard = subprocess.Popen(["sh", "-c", _GUARD, self._scratch], stdin=subprocess.PIPE, process_group=0)
        self._connection, theirs = multiprocessing.Pipe()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with theirs:
            self._connection.send((catalogue, arguments, stage))
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env=os.environ | {"PYTHONPATH": path, "TMPDIR": self._scratch, "PYTHONUNBUFFERED": "1"},
            )

    def greeting(self, until: float) -> tuple[Machine, list[Part]]:
        machine, parts = self._receive(until)
        return machine, parts

    def run(self, part: Part, until: float) -> Iterator[Row]:
        with suppress(ConnectionError):  # receiving then says how the process ended
            self._connection.send(part)
        while (row := self._receive(until)) is not None:
            yield row

    def close(self, until: float) -> None:
        """The driver may need seconds to take the card's memory back, and the process lasts until it has."""
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, until - time.monotonic()))
        self._connection.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _receive(self, until: float) -> Any:
        if not self._connection.poll(max(0, until - time.monotonic())):
            raise TimeoutError
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, until - time.monotonic()))
            raise Failed(f"Its process ended with status {self._process.returncode}.") from None
        if isinstance(message, str):
            raise Failed(message or "It asked to exit.")
        return message


def _serve(connection: Connection) -> None:
    """Sends a greeting, then for each part its rows and None. A string is a failure, and the last message."""
    catalogue, arguments, stage = connection.recv()
    try:
        opened: Stage = import_module(catalogue).open_stage(arguments, stage)
        connection.send((opened.machine, list(opened.parts)))
        while True:
            for row in opened.parts[connection.recv()]():
                connection.send(row)
            connection.send(None)
    except SystemExit as refusal:
        connection.send(str(refusal))
    except Exception as error:
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    _serve(Connection(descriptor))

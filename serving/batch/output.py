"""The output file: one run at a time appends whole rows to it, and only if every row in it is that job's."""

import fcntl
import io
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from serving.batch.rows import row_start
from serving.batch.stamp import Stamp

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 5.0


class OutputFile:
    def __init__(self, path: Path, file: io.FileIO) -> None:
        self.path = path
        self.num_rows = 0
        self.num_failed = 0
        self._file = file
        self._end = 0  # of the last whole row
        self._synced = time.monotonic()

    def resume(self, stamp: Stamp, cross_off: Callable[[int], bool]) -> Stamp:
        """Crosses off the lines that have their row, and returns the stamp for the rest.

        Nothing is changed until all of the file is known to be ours.
        """
        with _reporting(self.path), open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            text = b"\n"
            for number, text in enumerate(reader, 1):
                if self._is_torn(text, stamp) or (not self.num_rows and self._is_torn(text, stamp.in_version_1())):
                    self._file.truncate(self._end)
                    return stamp
                if not text.isspace():
                    row = _parsed(text)
                    stamp = stamp if self.num_rows else stamp.continuing(row)
                    self._take_over(number, row, stamp, cross_off)
                self._end += len(text)
            if not text.endswith(b"\n"):  # a whole row, which another program wrote back in its own way
                self._end += self._file.write(b"\n")
        return stamp

    def write(self, row: dict[str, Any]) -> None:
        """In ASCII, so that no reader can take a character of an answer for the end of a line."""
        data = json.dumps(row, allow_nan=False).encode() + b"\n"
        with _reporting(self.path):
            try:
                left = memoryview(data)
                while left:
                    left = left[self._file.write(left) :]
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(self._end)
                raise
        self._end += len(data)
        self._count(row)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with _reporting(self.path):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _is_torn(self, text: bytes, stamp: Stamp) -> bool:
        """Whether it is the unfinished start of a row of this job. After a power cut, the rest may be zeros."""
        if text.endswith(b"\n"):
            return False
        written, start = text.rstrip(b"\0"), row_start(stamp)
        return bool(written or self._end) and start.startswith(written[: len(start)])

    def _take_over(self, number: int, row: Any, stamp: Stamp, cross_off: Callable[[int], bool]) -> None:
        try:
            if not cross_off(line := stamp.line_of(row)):
                raise ValueError(f"is one too many for line {line} of the input")
        except ValueError as error:
            raise ValueError(
                f"{self.path} is left as it is, because its line {number} {error}. "
                "Choose another output, or delete this one to start again."
            ) from None
        self._count(row)

    def _count(self, row: dict[str, Any]) -> None:
        self.num_rows += 1
        self.num_failed += row.get("error") is not None


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    """The lock is the kernel's, so it ends with the process however that ends."""
    with _reporting(path):
        if path.exists() and not path.is_file():
            raise ValueError(f"The output must be a regular file, which a later run can resume. {path} is not.")
        file = io.FileIO(path, "a+")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing to {path}. Wait for it, or choose another output.") from None
        except OSError as error:  # some cluster file systems have no locks
            logger.warning("Cannot lock %s: %s. Start no second run on it.", path, error.strerror)
        yield OutputFile(path, file)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from None

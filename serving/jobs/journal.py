"""A file of JSON rows that outlives a kill. One run at a time appends whole rows, and only to its own job's file."""

import fcntl
import io
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 5.0


class Journal:
    """Call `resume` before `write`. A fault of the disk is a ValueError, and leaves only whole rows."""

    def __init__(self, path: Path, file: io.FileIO) -> None:
        self.path = path
        self.num_rows = 0
        self._file = file
        self._end = 0  # of the last whole row
        self._synced = time.monotonic()

    def resume(self, take_over: Callable[[Any], None], row_starts: Callable[[], Iterable[bytes]]) -> None:
        """Hands every row to `take_over`, and drops a torn last one. Nothing changes until all are known to be ours.

        `take_over` gets None for a line that is not JSON. For a row that is not this job's, it raises a ValueError that
        completes "The row ...". `row_starts` gives the ways in which the next row of this job could begin. They tell
        whose a torn row was, even if that is all the file holds.
        """
        with reporting_write_errors(self.path), open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            text = b"\n"
            for number, text in enumerate(reader, 1):
                if not text.endswith(b"\n") and any(self._is_torn(text, start) for start in row_starts()):
                    self._file.truncate(self._end)
                    return
                if not text.isspace():
                    self._take_over(number, text, take_over)
                self._end += len(text)
            if not text.endswith(b"\n"):  # a whole row, which another program wrote back in its own way
                self._end += self._file.write(b"\n")

    def write(self, row: dict[str, Any]) -> None:
        """In ASCII, so that no reader can take a character of an answer for the end of a line."""
        data = json.dumps(row, allow_nan=False).encode() + b"\n"
        with reporting_write_errors(self.path):
            try:
                left = memoryview(data)
                while left:
                    left = left[self._file.write(left) :]
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(self._end)
                raise
        self._end += len(data)
        self.num_rows += 1
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with reporting_write_errors(self.path):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _is_torn(self, text: bytes, start: bytes) -> bool:
        """Whether it is the unfinished start of a row of this job. After a power cut, the rest may be zeros."""
        written = text.rstrip(b"\0")
        return bool(written or self._end) and start.startswith(written[: len(start)])

    def _take_over(self, number: int, text: bytes, take_over: Callable[[Any], None]) -> None:
        try:
            take_over(_parsed(text))
        except ValueError as error:
            raise ValueError(
                f"{self.path} is left as it is, because its line {number} {error}. "
                "Choose another output, or delete this one to start again."
            ) from None
        self.num_rows += 1


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """The lock is the kernel's, so it ends with the process however that ends."""
    with reporting_write_errors(path):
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
        yield Journal(path, file)


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from None

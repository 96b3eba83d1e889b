"""The input file as numbered lines of text, any of which can be read again."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAX_LINE = 200_000_000
"""Characters. The largest image that the engine takes fits, as a data URL."""
_PADDING = " \t\n\ufeff"  # files that were joined have a byte-order mark in the middle


class Line(NamedTuple):
    number: int
    position: int
    """Opaque, as a text file's `tell` is."""
    text: str | None
    """None if it is too long. What could not be decoded is there as lone surrogates."""


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        encoding = json.detect_encoding(file.read(4))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(file, encoding, errors)
        self._version = self._current_version()

    def __iter__(self) -> Iterator[Line]:
        """Blank lines are counted, and left out."""
        self._text.seek(0)
        number = 0
        while line := self._next(number := number + 1):
            if line.text != "":
                yield line

    def read(self, number: int, position: int) -> Line:
        self._text.seek(position)
        line = self._next(number)
        if line is None or self._current_version() != self._version:
            raise ValueError(f"{self.path} changed while the job ran. Restore it, and the same command resumes.")
        return line

    def _next(self, number: int) -> Line | None:
        try:
            position = self._text.tell()
            text = self._text.readline(MAX_LINE + 1)
            if len(text) <= MAX_LINE or text.endswith("\n"):
                return Line(number, position, text.strip(_PADDING)) if text else None
            while text and not text.endswith("\n"):
                text = self._text.readline(1 << 20)
            return Line(number, position, None)
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} starts as {self._text.encoding.upper()}, but is damaged or cut off at or after line "
                f"{number}: {error}."
            ) from None
        except OSError as error:
            raise _unreadable(self.path, error) from None

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._text.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """A pipe is copied to a temporary file, since each line is read more than once."""
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            source = InputFile(path, file)
        except OSError as error:
            raise _unreadable(path, error) from None
        yield source


def _unreadable(path: Path, error: OSError) -> ValueError:
    return ValueError(f"Cannot read {path}: {error.strerror}.")

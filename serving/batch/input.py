"""The input file: numbered lines that can be read again, each a request or the reason why it is none."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hybridlm.engine import describe, summarize, unsupported, utf8
from serving.openai.body import Body, read_body
from serving.openai.decisions import DecisionBody, read_decision_body
from serving.openai.spelling import present

MAX_LINE = 200_000_000
"""Characters. The largest image that the engine takes fits, as a data URL."""
_PADDING = " \t\n\ufeff"  # files that were joined have a byte-order mark in the middle
CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
DECISIONS_URL = "/v1/decisions"
KEYS = ("custom_id", "method", "url", "body")
_RECORDS = ("input", "content", "output", "questions", "instructions", "choices", "levels")
"""The members of a decision's body, at any depth, that may be lists of objects with fields of their own."""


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


class BadLine(ValueError):
    """With the `code` of its error row. Any other ValueError about a line is an `invalid_request`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _envelope(line: Line) -> dict[str, Any]:
    if line.text is None:
        raise BadLine("line_too_long", f"It has more than the limit of {MAX_LINE:,} characters.")
    try:
        envelope = json.loads(line.text)
    except json.JSONDecodeError as error:
        _check_encoding(line.text)
        raise BadLine("invalid_json_line", f"It is not valid JSON. {error.msg}: column {error.colno}.") from None
    except (ValueError, RecursionError) as error:
        raise BadLine("invalid_json_line", f"Its JSON cannot be read. {summarize(error)}") from None
    if not isinstance(envelope, dict):
        raise BadLine("invalid_json_line", f"It must be a JSON object, not {describe(envelope)}.")
    return envelope


def _custom_id(envelope: dict[str, Any]) -> str:
    custom_id = envelope.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        found = "it has none" if custom_id is None else f"it is {describe(custom_id)}"
        raise BadLine("invalid_custom_id", f"custom_id must be a non-empty string, but {found}.")
    try:
        utf8(custom_id, "custom_id")
    except ValueError as error:
        raise BadLine("invalid_custom_id", f"{error} Is the file saved as UTF-8?") from None
    return custom_id


def _body(envelope: dict[str, Any]) -> Body | DecisionBody:
    envelope = present(envelope)
    method, url, body = envelope.get("method", ""), envelope.get("url"), envelope.get("body")
    if not isinstance(method, str) or method.strip().upper() not in ("", "POST"):
        raise ValueError(f"method must be 'POST', not {describe(method)}.")
    if url not in (CHAT_URL, COMPLETIONS_URL, DECISIONS_URL):
        raise BadLine(
            "invalid_url", f"url must be {CHAT_URL}, {COMPLETIONS_URL} or {DECISIONS_URL}, not {describe(url)}."
        )
    if not isinstance(body, dict):
        raise ValueError(f"body must be a JSON object, not {describe(body)}.")
    for key in envelope:
        if key not in KEYS:
            raise ValueError(f"{unsupported('key', key[:100], KEYS)} A request's settings go in its body.")
    if url == DECISIONS_URL:
        return read_decision_body(_without_gaps(body))
    return read_body(body, is_chat=url == CHAT_URL)


def _without_gaps(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every question, item or part the fields of all of them. A JSON part's own data stays as it is."""
    fields = present(fields)
    for name in _RECORDS:
        if isinstance(fields.get(name), list):
            fields[name] = [_without_gaps(each) if isinstance(each, dict) else each for each in fields[name]]
    return fields


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"It has bytes that are not valid text, at column {error.start + 1}. Save the file as UTF-8."
        raise BadLine("invalid_encoding", message) from None


@dataclass
class Entry:
    """Holds what was read before any fault."""

    content: Body | DecisionBody | Exception
    in_format: bool = False
    """Whether it was meant as a batch request at all."""
    custom_id: str | None = None


def read_entry(line: Line) -> Entry:
    in_format, custom_id = False, None
    try:
        envelope = _envelope(line)
        in_format = not envelope.keys().isdisjoint(KEYS)
        custom_id = _custom_id(envelope)
        _check_encoding(line.text or "")
        return Entry(_body(envelope), in_format, custom_id)
    except (ValueError, RecursionError) as error:
        return Entry(error.with_traceback(None), in_format, custom_id)  # its frames would keep the line alive

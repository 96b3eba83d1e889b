"""The output file and its rows. One run at a time appends whole rows, and only if every row in it is that job's."""

import fcntl
import hashlib
import io
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hybridlm.engine import Options, summarize
from serving.batch.input import BadLine

VERSION = 2
STAMP_KEY = "hybridlm"
# These decide the answers. Sizes and other options may change between runs, as after running out of memory.
_DECIDING = (
    *("revision", "seed", "dtype", "mm_processor_kwargs", "enable_mamba_checkpoint", "mamba_checkpoint_token"),
    "generation_config",
)
_MAX_MESSAGE = 2000
logger = logging.getLogger(__name__)

_SYNC_SECONDS = 5.0


@dataclass(frozen=True)
class Stamp:
    """What ties a row to its job. With it, the output alone says how far the job has come."""

    input: str
    settings: dict[str, Any]
    """The model, and those deciding options that are not at their default."""
    version: int = VERSION
    """A job keeps the version that it began with, as that says what its lines mean."""

    @classmethod
    def of(cls, input_digest: str, options: Options) -> Self:
        model, defaults = os.fspath(options.model), Options(model=options.model)
        folder = Path(model).expanduser()
        settings: dict[str, Any] = {"model": str(folder.resolve()) if model != "demo" and folder.is_dir() else model}
        settings |= {name: value for name in _DECIDING if (value := getattr(options, name)) != getattr(defaults, name)}
        if options.load_format == "dummy":
            settings["load_format"] = "dummy"
        if options.hf_overrides:
            # As a row will give it back. A config may hold Infinity, which a row may not.
            settings["hf_overrides"] = json.loads(json.dumps(dict(options.hf_overrides)), parse_constant=str)
        return cls(input_digest, settings)

    @property
    def has_first_defaults(self) -> bool:
        """Whether `generation_config.json` is ignored whatever the option says, and -1 is a seed like any other."""
        return self.version == 1

    def in_version_1(self) -> Self:
        settings = {name: value for name, value in self.settings.items() if name != "generation_config"}
        return replace(self, settings=settings, version=1)

    def continuing(self, first_row: Any) -> Self:
        """The stamp for an output that begins with this row."""
        match first_row:
            case {"hybridlm": {"version": 1}}:
                return self.in_version_1()
        return self

    @cached_property
    def job(self) -> str:
        return hashlib.sha256(json.dumps([self.input, self.settings], sort_keys=True).encode()).hexdigest()[:16]

    def line_of(self, row: Any) -> int:
        """The line that a row of this job answers. For any other row, a ValueError that completes "The row ..."."""
        stamp = row.get(STAMP_KEY) if isinstance(row, dict) else None
        match stamp:
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"has format version {version}, and this release of hybridlm reads up to {VERSION}")
            case {"version": 1 | 2 as version, "line": int(number), "input": str(digest), "settings": dict(settings)}:
                if digest != self.input:
                    raise ValueError("answers another input, or this one before it was edited")
                if version != self.version:
                    raise ValueError(f"has format version {version}, and the rows before it have {self.version}")
                if settings != self.settings:
                    raise ValueError(f"was made with {json.dumps(settings)}, not {json.dumps(self.settings)}")
                return number
        raise ValueError("is damaged, or was not written by run-batch")


def row_start(stamp: Stamp) -> bytes:
    """How every row of a job begins. It tells whose a torn row was, even if that is all the file holds."""
    return json.dumps({"id": f"batch_req_{stamp.job}_"}).removesuffix('"}').encode()


def request_id(stamp: Stamp, number: int) -> str:
    return f"{stamp.job}_{number}"


def answer_row(stamp: Stamp, number: int, custom_id: str | None, body: dict[str, Any]) -> dict[str, Any]:
    response = {"status_code": 200, "request_id": f"req_{request_id(stamp, number)}", "body": body}
    return _row(stamp, number, custom_id, response, None)


def error_row(stamp: Stamp, number: int, custom_id: str | None, error: Exception) -> dict[str, Any]:
    code = error.code if isinstance(error, BadLine) else "invalid_request"
    message = str(error)[:_MAX_MESSAGE] if isinstance(error, ValueError) else summarize(error)
    message = message.encode(errors="backslashreplace").decode()  # strict JSON parsers refuse a lone surrogate
    return _row(stamp, number, custom_id, None, {"code": code, "message": f"Line {number}: {message}", "line": number})


def _row(stamp: Stamp, number: int, custom_id: str | None, response: object, error: object) -> dict[str, Any]:
    return {
        "id": f"batch_req_{request_id(stamp, number)}",
        "custom_id": custom_id,
        "response": response,
        "error": error,
        STAMP_KEY: {"version": stamp.version, "line": number, "input": stamp.input, "settings": stamp.settings},
    }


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

"""The first pass over the input. It needs no model, so what is wrong with a file shows within seconds."""

import hashlib
import sqlite3
from dataclasses import dataclass
from typing import NamedTuple

from hybridlm.engine import describe
from serving.batch.input import BadLine, InputFile, read_entry
from serving.jobs.ledger import Ledger


class Place(NamedTuple):
    number: int
    position: int
    duplicate_of: int | None
    """The earlier line that has the same custom_id."""


class _SeenIds:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute
        self._execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID")

    def add(self, number: int, custom_id: str) -> int | None:
        """Returns the earlier line that has it."""
        digest = hashlib.sha256(custom_id.encode()).digest()[:16]
        if self._execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, number)).rowcount:
            return None
        return int(self._execute("SELECT number FROM ids WHERE digest = ?", (digest,)).fetchone()[0])


@dataclass(frozen=True)
class Survey:
    num_lines: int
    digest: str
    """Of the lines and their numbers, whatever the encoding and the line ends. Part of the stored format."""
    notes: list[str]
    ledger: Ledger[Place]
    """It holds every line."""


def survey(source: InputFile, database: sqlite3.Connection, model: str) -> Survey:
    """A file that is not JSONL of requests at all is a ValueError."""
    ledger, ids, digest = Ledger[Place](database), _SeenIds(database), hashlib.sha256()
    num_lines = num_bad = 0
    first_fault = other_model = ""
    opens_array = ends_array = any_in_format = False
    for line in source:
        digest.update(f"{line.number} {line.text or ''}\n".encode(errors="surrogatepass"))
        entry = read_entry(line)
        duplicate_of = None if entry.custom_id is None else ids.add(line.number, entry.custom_id)
        ledger.add(line.number, Place(line.number, line.position, duplicate_of))
        fault = duplicate(entry.custom_id, duplicate_of) if duplicate_of else entry.content
        if isinstance(fault, Exception):
            num_bad += 1
            first_fault = first_fault or f"Line {line.number}: {fault}"
        named = None if isinstance(entry.content, Exception) else entry.content.model
        if not other_model and named not in (None, model):
            other_model = f"Line {line.number} names the model {describe(named)}. Every line runs on {model}."
        opens_array |= not num_lines and (line.text or "").startswith("[")
        ends_array = (line.text or "").endswith("]")
        any_in_format |= entry.in_format
        num_lines += 1

    if not num_lines:
        raise ValueError(f"{source.path} is empty.")
    # Of an array that has an item on each line, only the last one reads as a request: the others end in a comma.
    if opens_array and ends_array and num_lines - num_bad <= 1:
        raise ValueError(
            f"{source.path} is a JSON array, not JSONL. Put one request on each line, as jq -c '.[]' does."
        )
    if not any_in_format:
        raise ValueError(
            f"{source.path} has no line that is a JSON object with custom_id, method, url and body. {first_fault}"
        )
    bad = f"Bad lines, which become error rows: {num_bad:,} of {num_lines:,}. {first_fault}" if num_bad else ""
    return Survey(num_lines, digest.hexdigest()[:32], [note for note in (bad, other_model) if note], ledger)


def duplicate(custom_id: str | None, first_line: int) -> BadLine:
    return BadLine("duplicate_custom_id", f"Its custom_id {describe(custom_id)} is that of line {first_line}.")

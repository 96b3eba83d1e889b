"""What a job has to know of every line. It is kept in a temporary database, so memory does not grow with the file."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE ids (digest BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE unanswered (number INTEGER PRIMARY KEY, position TEXT, duplicate_of INTEGER);
CREATE TABLE keys (number INTEGER PRIMARY KEY, key BLOB);
"""


class Place(NamedTuple):
    number: int
    position: int
    duplicate_of: int | None
    """The earlier line that has the same custom_id."""


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        self._execute = database.execute

    def add(self, number: int, position: int, custom_id: str | None) -> Place:
        duplicate_of = None
        if custom_id is not None:
            digest = hashlib.sha256(custom_id.encode()).digest()[:16]
            if not self._execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, number)).rowcount:
                (duplicate_of,) = self._execute("SELECT number FROM ids WHERE digest = ?", (digest,)).fetchone()
        # A position may take more than 64 bits.
        self._execute("INSERT INTO unanswered VALUES (?, ?, ?)", (number, str(position), duplicate_of))
        return Place(number, position, duplicate_of)

    def cross_off(self, number: int) -> bool:
        """False if there is no such line, or it is crossed off already."""
        return 0 < number < 2**63 and self._execute("DELETE FROM unanswered WHERE number = ?", (number,)).rowcount > 0

    def unanswered(self, window: int, key: Callable[[Place], bytes]) -> Iterator[Place]:
        """The lines that were not crossed off, `window` of them at a time, each lot in the order of `key`."""
        last = 0
        while True:
            self._execute("DELETE FROM keys")
            start = last
            for place in self._places("unanswered WHERE number > ? ORDER BY number LIMIT ?", start, window):
                self._execute("INSERT INTO keys VALUES (?, ?)", (place.number, key(place)))
                last = place.number
            if last == start:
                return
            # CROSS keeps SQLite from scanning all lines for each window.
            yield from self._places("keys CROSS JOIN unanswered USING (number) ORDER BY key, number")

    def _places(self, clauses: str, *values: int) -> Iterator[Place]:
        rows = self._execute(f"SELECT number, position, duplicate_of FROM {clauses}", values)
        return (Place(number, int(position), duplicate_of) for number, position, duplicate_of in rows)


@contextmanager
def open_ledger() -> Iterator[Ledger]:
    """SQLite unlinks a database without a name as soon as it has opened it, so not even a kill leaves it behind."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Ledger(database)
    except sqlite3.OperationalError as error:
        raise ValueError(
            f"Cannot keep the job's temporary index: {error}. Set TMPDIR to a folder with room, and run it again."
        ) from None

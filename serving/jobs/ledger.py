"""Which rows are still unanswered, and the order in which they go to the engine.

The ledger is kept in a temporary database, so memory does not grow with the file.
"""

import pickle
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

_SCHEMA = """
CREATE TABLE unanswered (number INTEGER PRIMARY KEY, note BLOB);
CREATE TABLE keys (number INTEGER PRIMARY KEY, key BLOB);
"""


class Ledger[Note]:
    """Rows are numbered from 1. A row's note is what the job needs to ask about it, and is pickled."""

    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        self._execute = database.execute

    def add(self, number: int, note: Note) -> None:
        self._execute("INSERT INTO unanswered VALUES (?, ?)", (number, pickle.dumps(note)))

    def cross_off(self, number: int) -> bool:
        """False if there is no such row, or it is crossed off already."""
        return 0 < number < 2**63 and self._execute("DELETE FROM unanswered WHERE number = ?", (number,)).rowcount > 0

    def unanswered(self, window: int, key: Callable[[Note], bytes]) -> Iterator[tuple[int, Note]]:
        """The rows that were not crossed off, `window` of them at a time, each lot in the order of `key`."""
        last = 0
        while True:
            self._execute("DELETE FROM keys")
            start = last
            for last, note in self._rows("unanswered WHERE number > ? ORDER BY number LIMIT ?", start, window):
                self._execute("INSERT INTO keys VALUES (?, ?)", (last, key(note)))
            if last == start:
                return
            # CROSS keeps SQLite from scanning all rows for each window.
            yield from self._rows("keys CROSS JOIN unanswered USING (number) ORDER BY key, number")

    def _rows(self, clauses: str, *values: int) -> Iterator[tuple[int, Note]]:
        rows = self._execute(f"SELECT number, note FROM {clauses}", values)
        return ((number, pickle.loads(note)) for number, note in rows)


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """SQLite unlinks a database without a name as soon as it has opened it, so not even a kill leaves it behind."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;")
            yield database
    except sqlite3.OperationalError as error:
        raise ValueError(
            f"Cannot keep the job's temporary index: {error}. Set TMPDIR to a folder with room, and run it again."
        ) from None

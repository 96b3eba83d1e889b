"""A job's rows on disk: those still to ask about, and the answers so far, which it reads back in the table's order."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from serving.jobs import DEFAULT_WINDOW
from serving.jobs.ledger import Ledger
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire, RowInput
from serving.table.reading import Table

_MAX_LABEL = 100


class Sheet:
    """It reads all of the table at once and needs no model, so what is wrong with a file shows before one loads."""

    def __init__(self, database: sqlite3.Connection, table: Table, questionnaire: Questionnaire) -> None:
        self._ledger = Ledger[RowInput](database)
        self._execute = database.execute
        self._execute("CREATE TABLE labels (number INTEGER PRIMARY KEY, label TEXT)")
        self._execute("CREATE TABLE answers (number INTEGER PRIMARY KEY, cells TEXT)")
        self.num_rows = self.num_done = self.computed_tokens = self.saved_tokens = 0
        self._oddities: dict[str, tuple[int, int]] = {}  # how many rows have each, and the line of the first
        digest = hashlib.sha256(json.dumps(table.columns).encode())
        for row in table.rows():
            self.num_rows += 1
            cells = [row.cells[column] for column in table.columns]
            digest.update(json.dumps([cells, row.fault is not None]).encode())
            self._execute("INSERT INTO labels VALUES (?, ?)", (row.number, json.dumps(cells[0][:_MAX_LABEL])))
            if row.fault is not None:  # every run finds it again, so it needs no line in the journal
                self._note("Rows that cannot be read, and get an error", row.line)
                self.add(Answered.failed(row.number, questionnaire, row.fault))
                continue
            self._ledger.add(row.number, asked := questionnaire.input_of(row.cells))
            if asked.image is None and asked.text and questionnaire.reader.image_column is not None:
                self._note("Rows that name no photo, and are judged by their text alone", row.line)
            elif asked.image is not None and os.path.isabs(asked.image) and not os.path.isfile(asked.image):
                self._note("Rows whose photo is missing, and that get an error", row.line)
            elif asked.image is not None and not os.path.isabs(asked.image) and asked.image[:5].lower() != "data:":
                self._note("Rows whose photo is a URL, which is never fetched, and that get an error", row.line)
        self.digest = digest.hexdigest()[:32]
        """Of the names and the cells, however the file spells them. Part of the stored format."""

    @property
    def notes(self) -> list[str]:
        return [
            f"{what}: {count:,} of {self.num_rows:,}. The first is on line {line}."
            for what, (count, line) in self._oddities.items()
        ]

    def unanswered(self) -> Iterator[tuple[int, RowInput]]:
        """Sorted by prefix, a window at a time."""
        return self._ledger.unanswered(DEFAULT_WINDOW, lambda asked: asked.prefix_key)

    def take_over(self, answered: Answered) -> bool:
        """For a row of an earlier run. False if there is no such row, or it has its answers."""
        if is_open := self._ledger.cross_off(answered.number):
            self.add(answered)
        return is_open

    def add(self, answered: Answered) -> None:
        """For a row of this run. It stays in the ledger, which is being read, and hands out each row once."""
        self._execute("INSERT INTO answers VALUES (?, ?)", (answered.number, json.dumps(answered.values)))
        self.num_done += 1
        self.computed_tokens += answered.computed_tokens
        self.saved_tokens += answered.saved_tokens

    def answers(self) -> Iterator[tuple[int, str, list[Any]]]:
        """Each row's number, first cell and values."""
        rows = self._execute("SELECT number, label, cells FROM answers JOIN labels USING (number) ORDER BY number")
        return ((number, json.loads(label), json.loads(cells)) for number, label, cells in rows)

    def _note(self, what: str, line: int) -> None:
        count, first = self._oddities.get(what, (0, line))
        self._oddities[what] = count + 1, first

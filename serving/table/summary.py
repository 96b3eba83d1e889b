"""What a job prints at its end: each question's counts and least sure rows. Its memory does not grow with the rows."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hybridlm.engine import Question
from serving.table.questionnaire import Extract, Questionnaire, confidence_column

_LISTED_ROWS = 3
_LISTED_ANSWERS = 10
_COUNTED_EXTRACTS = 200
"""Different answers to one extract. Those that first appear later count among the others."""
_MAX_SHOWN = 40
_MAX_ERROR = 300


def printable(text: str, limit: int | None = None) -> str:
    """For a terminal, on one line: whatever could steer it is written as an escape."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return f"{shown}..." if limit is not None and len(text) > limit else shown


class _Doubt(NamedTuple):
    """The greatest is the least sure, and of equals the first."""

    negated_confidence: float
    negated_number: int
    label: str
    answer: str


class _Tally:
    def __init__(self, name: str, question: Question | Extract) -> None:
        self.name, self._question = name, question
        self.has_confidence = isinstance(question, Question)
        self._counts: Counter[str] = Counter()
        self._total = 0
        self._doubts: list[_Doubt] = []

    def add(self, number: int, label: str, value: Any, confidence: float | None) -> None:
        answer = self._spelled(value)
        self._total += 1
        if self.has_confidence or answer in self._counts or len(self._counts) < _COUNTED_EXTRACTS:
            self._counts[answer] += 1
        if confidence is not None:
            keep = heapq.heappush if len(self._doubts) < _LISTED_ROWS else heapq.heappushpop
            keep(self._doubts, _Doubt(-confidence, -number, label, answer))

    def lines(self) -> Iterator[str]:
        commonest = self._counts.most_common(_LISTED_ANSWERS)
        counts = [f"{_shown(answer)} ({count:,})" for answer, count in commonest]
        if others := self._total - sum(count for _, count in commonest):
            counts.append(f"and others ({others:,})")
        yield f"{_shown(self.name)}: {', '.join(counts) or 'no answers'}"
        for doubt in sorted(self._doubts, reverse=True):
            row = _row(-doubt.negated_number, doubt.label)
            yield f"  least sure: {row}: {_shown(doubt.answer)}, {-doubt.negated_confidence:.4f}"

    def _spelled(self, value: Any) -> str:
        """A score counts for the level that is nearest to it."""
        if isinstance(self._question, Question) and self._question.type == "score":
            return str(self._question.options[int(value + 0.5)].value)
        return str(value).lower() if isinstance(value, bool) else value


class Summary:
    def __init__(self, questionnaire: Questionnaire) -> None:
        self.num_rows = self.num_failed = 0
        self._columns = list(questionnaire.columns)
        self._tallies = [_Tally(*named) for named in questionnaire.questions.items()]
        self._errors: list[str] = []

    def add(self, number: int, label: str, values: Sequence[Any]) -> None:
        """`label` helps a person to know the row."""
        self.num_rows += 1
        cells = dict(zip(self._columns, values, strict=True))
        for tally in self._tallies:
            if (value := cells[tally.name]) is not None:
                confidence = cells[confidence_column(tally.name)] if tally.has_confidence else None
                tally.add(number, label, value, confidence)
        if (error := values[-1]) is not None:
            self.num_failed += 1
            if len(self._errors) < _LISTED_ROWS:
                self._errors.append(f"  {_row(number, label)}: {printable(error, _MAX_ERROR)}")

    def lines(self) -> Iterator[str]:
        for tally in self._tallies:
            yield from tally.lines()
        if self.num_failed:
            first = f", of which the first {_LISTED_ROWS} are" if self.num_failed > _LISTED_ROWS else ""
            yield f"Rows with an error: {self.num_failed:,}{first}"
            yield from self._errors


def _row(number: int, label: str) -> str:
    return f"row {number} ({_shown(label)})" if label else f"row {number}"


def _shown(text: str) -> str:
    return printable(text, _MAX_SHOWN) or '""'

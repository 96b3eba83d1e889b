"""Cuts rows that are sorted by prefix into batches. A batch goes to one engine, so only its rows are sure to share."""

import base64
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from hybridlm.engine import as_file
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire, RowInput

type Row = tuple[int, RowInput]

MAX_BYTES = 32 << 20
"""Of a batch's texts and photo files. A larger row is a batch of its own."""
_PHOTO_CHARACTERS = 1000
"""What a photo counts as. It has at least some hundred tokens."""
_EMPTY_BATCH_CHARACTERS = 200
"""A batch is made shorter only to spare a common prefix: half as long for one of half this many characters."""


def cut(rows: Iterable[Row], max_rows: int, max_bytes: int = MAX_BYTES) -> Iterator[list[Row]]:
    """Keeps the order, and reads one row more than a batch holds."""
    held: list[Row] = []
    sizes: list[int] = []
    shared: list[int] = []  # by each row and the one before it
    for row in rows:
        previous = held[-1][1] if held else RowInput("", None)
        held.append(row)
        shared.append(_shared(previous, row[1]))
        sizes.append(len(row[1].text) + (0 if row[1].image == previous.image else _photo_bytes(row[1].image)))
        while len(held) > max_rows or (len(held) > 1 and sum(sizes) > max_bytes):
            full = len(held) - 1
            end = min(range(1, full + 1), key=lambda end: shared[end] + _EMPTY_BATCH_CHARACTERS * (1 - end / full))
            yield held[:end]
            del held[:end], sizes[:end], shared[:end]
            sizes[0] = len(held[0][1].text) + _photo_bytes(held[0][1].image)
    if held:
        yield held


def with_photos(rows: Sequence[Row], questionnaire: Questionnaire) -> list[Row | Answered]:
    """Puts each photo in the place of its path. A row whose photo cannot be read gets its answer here."""
    read = cache(as_data_url)  # rows with one photo hold one string, which is also pickled once
    loaded: list[Row | Answered] = []
    for number, row in rows:
        try:
            loaded.append((number, row if row.image is None else row._replace(image=read(row.image))))
        except ValueError as error:
            loaded.append(Answered.failed(number, questionnaire, str(error)))
    return loaded


def split_off_failed(rows: Iterable[Row | Answered]) -> tuple[list[Row], list[Answered]]:
    """The rows to ask about, and those that have their error already. Both keep their order."""
    unanswered: list[Row] = []
    failed: list[Answered] = []
    for row in rows:
        if isinstance(row, Answered):
            failed.append(row)
        else:
            unanswered.append(row)
    return unanswered, failed


def as_data_url(photo: object) -> str:
    """Of a path, a file's bytes, an array of pixels or a data URL. A ValueError has the engine's words."""
    try:
        return f"data:;base64,{base64.b64encode(as_file(photo)).decode()}"
    except ValueError as error:
        raise ValueError(f"Image 0 is refused. {error}") from None


def _shared(first: RowInput, second: RowInput) -> int:
    """In characters. The photo comes first in a prompt, so rows with different photos share nothing."""
    if first.image != second.image:
        return 0
    text = os.path.commonprefix((first.text, second.text))  # noqa: RUF071 (these are no paths)
    return len(text) + _PHOTO_CHARACTERS * (first.image is not None)


def _photo_bytes(image: str | None) -> int:
    try:
        return 0 if image is None else os.path.getsize(image)
    except (OSError, ValueError):  # a data URL, or a path that will get its error
        return len(image or "")

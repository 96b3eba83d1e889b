"""What the model is shown of a row: a text made of its cells, and its photo."""

import difflib
import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from hybridlm.engine import describe, utf8

_TEMPLATE_TOKEN = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}])")
_ESCAPES = (("{{", "{"), ("}}", "}"), (r"\n", "\n"), (r"\t", "\t"), ("\\\\", "\\"))
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_INDEX = re.compile(r"\s*|__index_level_\d+__")
"""The name under which pandas and R write an index: none in CSV, and a made-up one in Parquet."""
_MAX_KEY = 1 << 16
_MAX_LISTED_COLUMNS = 20


class RowInput(NamedTuple):
    text: str
    image: str | None
    """A path, or a data URL."""

    @property
    def prefix_key(self) -> bytes:
        """Sorts rows with a common prefix next to one another. The photo comes first, as it does in the prompt."""
        photo = hashlib.sha256((self.image or "").encode(errors="surrogatepass")).digest()[:8]
        return photo + self.text[:_MAX_KEY].encode(errors="surrogatepass")


class Piece(NamedTuple):
    """Of a template. However a template spells its braces, line breaks and names, it has the same pieces."""

    text: str
    column: str | None
    """Whose cell follows the text. None at the end."""


@dataclass(frozen=True)
class RowReader:
    """Its columns are spelled as the table spells them."""

    template: tuple[Piece, ...] | None
    labels: dict[str, str]
    """Without a template: how the text names each of its columns."""
    image_column: str | None
    image_folder: Path

    @classmethod
    def of(
        cls, columns: Sequence[str], input_template: str | None, image_column: str | None, image_folder: Path | None
    ) -> Self:
        if image_column is not None:
            image_column = find_column(image_column, columns, "--image-column")
        template = None if input_template is None else _read_template(input_template, columns)
        if template is not None and image_column is None and len(template) == 1:
            raise ValueError(
                "--input-template names no column, so every row would get the same answers. "
                f"Write a column's name in braces. {_listing(columns)}"
            )
        # One spelling for every letter case of a header, or the answers would depend on it.
        # An index says nothing about its row.
        named = (column for column in columns if not _INDEX.fullmatch(column) and column != image_column)
        labels = {column: _tidy(column).capitalize() for column in named}
        return cls(template, labels, image_column, (image_folder or Path()).absolute())

    def read(self, cells: Mapping[str, str]) -> RowInput:
        image = self._image(cells[self.image_column].strip()) if self.image_column is not None else None
        if self.template is None:
            lines = ((label, _value(cells[column])) for column, label in self.labels.items())
            return RowInput("\n".join(f"{label}: {value}" for label, value in lines if value), image)
        values = ["" if column is None else _value(cells[column]) for _, column in self.template]
        if image is None and not any(values):  # the template's own words say nothing about the row
            return RowInput("", None)
        return RowInput("".join(text + value for (text, _), value in zip(self.template, values, strict=True)), image)

    def _image(self, cell: str) -> str | None:
        if not cell or _URL.match(cell):  # the engine reads a data URL, and says why it fetches no other
            return cell or None
        return os.path.join(self.image_folder, os.path.expanduser(cell) if cell.startswith("~/") else cell)


def folded(name: str) -> str:
    """Equal for names that a person, a spreadsheet or SQL takes for the same."""
    return _tidy(name).casefold()


def find_column(name: str, columns: Sequence[str], asker: str) -> str:
    """The column of exactly this name, or else the one that differs only in letter case and spaces."""
    if name in columns:
        return name
    matches = [column for column in columns if folded(column) == folded(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(map(describe, matches))
        raise ValueError(f"{asker} names the column {describe(name)}, which could be {choices}. Spell it exactly.")
    by_folded = {folded(column): column for column in columns}
    nearest = difflib.get_close_matches(folded(name), by_folded, 1)
    hint = f"Did you mean {describe(by_folded[nearest[0]])}?" if nearest else _listing(columns)
    raise ValueError(f"{asker} names the column {describe(name)}, which the table lacks. {hint}")


def _read_template(template: str, columns: Sequence[str]) -> tuple[Piece, ...]:
    """Not `str.format`'s syntax: all that stands between two braces is a column's name, dots and colons too."""
    utf8(template, "--input-template")
    escapes, pieces, text = dict(_ESCAPES), [], ""
    for index, token in enumerate(_TEMPLATE_TOKEN.split(template)):
        if index % 2 == 0 or token in escapes:
            text += escapes.get(token, token)
        elif len(token) == 1:
            raise ValueError(f"--input-template has a {token} without its partner. Write {token * 2} for a brace.")
        else:
            pieces.append(Piece(text, find_column(token[1:-1], columns, "--input-template")))
            text = ""
    return (*pieces, Piece(text, None))


def _listing(columns: Sequence[str]) -> str:
    more = len(columns) - _MAX_LISTED_COLUMNS
    names = ", ".join(map(describe, columns[:_MAX_LISTED_COLUMNS]))
    return f"Its columns are {names}{f' and {more:,} more' if more > 0 else ''}."


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def _value(cell: str) -> str:
    """Without what depends on the program that saved it."""
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n").replace("\r", "\n"))

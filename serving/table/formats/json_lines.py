"""JSON Lines: one object on each line. The columns are all the keys, in the order in which they first appear."""

import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import BinaryIO

from serving.table.formats.source import Faults, Record, is_unicode, shorten, text_lines
from serving.table.formats.values import Number, json_text

MAX_COLUMNS = 16_384  # as in a spreadsheet; rows that each had keys of their own would take quadratic time
MAX_DEPTH = 100


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        kinds: dict[str, set[str]] = {}
        faults = Faults()
        for record, fields in _objects(file):
            faults.add(record)
            for name, value in fields.items():
                kinds.setdefault(name, set()).add(_kind(value))
            if len(kinds) > MAX_COLUMNS:
                raise ValueError(f"by line {record.line} it has more than {MAX_COLUMNS:,} different keys.")
        if faults.count and (not kinds or (faults.prevail and faults.count > 1)):
            raise ValueError(
                "JSON Lines has one whole object on each line. If this is a JSON array, convert it with "
                f"jq -c '.[]', and if its objects span lines, with jq -c. {faults.describe()}"
            )
        if not kinds:
            raise ValueError("it is empty. A table needs at least one row.")
        self.columns = list(kinds)
        self.notes: list[str] = []
        self.types = [_common_type(found - {"null"}) for found in kinds.values()]

    def records(self, file: BinaryIO) -> Iterator[Record]:
        for record, fields in _objects(file):
            yield Record(record.line, [fields.get(name) for name in self.columns], record.fault, record.json)


def _objects(file: BinaryIO) -> Iterator[tuple[Record, dict[str, object]]]:
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_without_repeats)
    for number, line in enumerate(text_lines(file, newline=None), 1):
        if text := line.removeprefix("\ufeff").strip():
            try:
                yield Record(number, (), json=text), _read_object(decoder, text)
            except ValueError as error:
                yield Record(number, (), f"line {number} {error}; it holds: {text}"), {}


def _read_object(decoder: json.JSONDecoder, text: str) -> dict[str, object]:
    try:
        fields = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON ({error.msg}: character {error.colno})") from None
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_deeper(fields, MAX_DEPTH):
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    if ("\\ud" in text or "\\uD" in text) and not is_unicode(json_text(fields)):
        raise ValueError("has half of a character (a lone surrogate)")
    return fields


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"repeats the key {shorten(name)!r}")
    return fields


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _kind(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case float():  # NaN and Infinity, which Python writes although JSON has neither
            return "float"
        case Number() if len(value) > 32 or len(value.lower().partition("e")[2]) > 4:
            return "text"
        case Number() if value.removeprefix("-").isdigit():
            size = abs(int(value))
            return "integer" if size <= 2**53 else "long integer" if size < 2**63 else "text"
        case Number() if Decimal(repr(float(value))) == Decimal(value):
            return "float"
    return "text"


def _common_type(kinds: set[str]) -> type:
    """The type that holds all of a column's values without loss."""
    if kinds == {"boolean"}:
        return bool
    if kinds and kinds <= {"integer", "long integer"}:
        return int
    return float if kinds and kinds <= {"integer", "float"} else str

"""What a job asks of every row, and the columns that the answers fill. It needs no model, and can be pickled."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hybridlm import StructuredOutputsParams
from hybridlm.engine import MAX_QUESTIONS, Question, SchemaChecker, describe, read_question, unsupported, utf8
from serving.table.row_inputs import RowInput, RowReader, folded

__all__ = ["ERROR_COLUMN", "Extract", "Questionnaire", "RowInput", "confidence_column", "load_questions"]

ERROR_COLUMN = "error"
_TYPES = ("predicate", "choice", "score", "extract")
_EXTRACT_KEYS = ("type", "name", "instructions", "schema")


@dataclass(frozen=True)
class Extract:
    """A question whose answer is generated."""

    name: str
    instructions: str
    schema: str | None
    """As JSON text."""


@dataclass(frozen=True)
class Questionnaire:
    questions: dict[str, Question | Extract]
    """By name, in the file's order."""
    columns: dict[str, type]
    """Those that are added to the table, each with `str`, `bool` or `float`."""
    reader: RowReader

    @classmethod
    def read(
        cls,
        questions: list[dict[str, Any]],
        columns: Sequence[str],
        *,
        input_template: str | None = None,
        image_column: str | None = None,
        image_folder: Path | None = None,
    ) -> Self:
        """`columns` are the table's. Photos are looked for from `image_folder`, or else from the working directory."""
        if not isinstance(questions, list | tuple):
            raise ValueError(f"The questions must be a list, in square brackets, not {describe(questions)}.")
        if not 1 <= len(questions) <= MAX_QUESTIONS:
            raise ValueError(f"There must be from 1 to {MAX_QUESTIONS} questions, not {len(questions):,}.")
        owners = {folded(column): f"the table's column {describe(column)}" for column in columns}
        if ERROR_COLUMN in owners:
            raise ValueError(f"The column for errors would have the name of {owners[ERROR_COLUMN]}. Rename that one.")
        owners[ERROR_COLUMN] = "the column for errors"
        by_name: dict[str, Question | Extract] = {}
        added: dict[str, type] = {}
        for index, fields in enumerate(questions):
            place = f"questions[{index}]"
            name, question = _read(fields, place)
            for column, kind in _columns(name, question).items():
                if owner := owners.get(folded(column)):
                    raise ValueError(
                        f"{place} would add the column {describe(column)}, which has the name of {owner}. "
                        "Give the question another name."
                    )
                owners[folded(column)], added[column] = f"a column of {place}", kind
            by_name[name] = question
        reader = RowReader.of(columns, input_template, image_column, image_folder)
        _check_schemas(by_name.values())
        return cls(by_name, added | {ERROR_COLUMN: str}, reader)

    def input_of(self, cells: Mapping[str, str]) -> RowInput:
        return self.reader.read(cells)


def confidence_column(name: str) -> str:
    return f"{name}_confidence"


def load_questions(path: Path) -> Any:
    """What the file holds, for `Questionnaire.read` to check."""
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"{path} has bytes that are not valid text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :].partition("\n")[0]
        raise ValueError(
            f"{path} is not a JSON list of questions. {error.msg}: line {error.lineno}, column {error.colno}, "
            f"at {describe(found) if found else 'the end of the line'}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON list of questions: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"one object has the key {describe(key)} twice")
        fields[key] = value
    return fields


def _read(fields: Any, place: str) -> tuple[str, Question | Extract]:
    if not isinstance(fields, Mapping):
        raise ValueError(f"{place} must be an object with a type, a name and instructions, not {describe(fields)}.")
    kind = fields.get("type")
    if kind not in _TYPES:
        raise ValueError(f"{place} needs a type, one of {', '.join(_TYPES)}{_type_hint(fields)}")
    question = _read_extract(fields, place) if kind == "extract" else read_question(fields, place)
    return _text(question.name, f"{place}.name"), question


def _type_hint(fields: Mapping[str, Any]) -> str:
    """Completes the sentence that lists the types."""
    if (kind := fields.get("type")) is not None:
        nearest = difflib.get_close_matches(describe(kind).lower(), _TYPES, 1)
        return f", not {describe(kind)}." + "".join(f" Did you mean {match}?" for match in nearest)
    strangers = [key for key in fields if key not in (*_EXTRACT_KEYS, "choices", "levels")]
    return f". {unsupported('key', describe(strangers[0]), _EXTRACT_KEYS)}" if strangers else "."


def _read_extract(fields: Mapping[str, Any], place: str) -> Extract:
    for key, value in fields.items():
        if key not in _EXTRACT_KEYS and value is not None:
            raise ValueError(f"{place}: {unsupported('key', describe(key), _EXTRACT_KEYS)}")
    schema = fields.get("schema")
    if schema is not None:
        if not isinstance(schema, Mapping):
            raise ValueError(f"{place}.schema must be a JSON schema, which is an object, not {describe(schema)}.")
        try:
            schema = str(StructuredOutputsParams(json=schema).json)  # which keeps it as text
        except ValueError as error:
            raise ValueError(f"{place}.schema: {error}") from None
    name, instructions = (_text(fields.get(key), f"{place}.{key}") for key in ("name", "instructions"))
    return Extract(name, instructions, schema)


def _check_schemas(questions: Iterable[Question | Extract]) -> None:
    checker = SchemaChecker()
    for index, question in enumerate(questions):
        if isinstance(question, Extract) and question.schema is not None:
            try:
                checker.check(question.schema)
            except ValueError as error:
                raise ValueError(f"questions[{index}].schema: {error}") from None


def _text(value: object, place: str) -> str:
    if not isinstance(value, str) or not value.strip():
        found = "it is missing" if value is None else f"it is {describe(value)}"
        raise ValueError(f"{place} must be a string that is not empty, but {found}.")
    utf8(value, place)
    return value


def _columns(name: str, question: Question | Extract) -> dict[str, type]:
    if isinstance(question, Extract):
        return {name: str}
    is_boolean = question.type == "predicate" or all(isinstance(option.value, bool) for option in question.options)
    kind = float if question.type == "score" else bool if is_boolean else str
    return {name: kind, confidence_column(name): float}

"""Reads questions in OpenAI's form. It needs no model."""

import difflib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

from hybridlm.decisions.inputs import json_text
from hybridlm.inputs.validation import FieldError, describe, utf8

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
MAX_PARTS = 255

type Part = str | Mapping[str, Any]
"""Text, or an image part in a chat's form."""

_OPTIONS_KEY = {"predicate": None, "choice": "choices", "score": "levels"}


class Option(NamedTuple):
    value: str | bool
    """A choice's value, or a level's label."""
    description: str | None = None


@dataclass(frozen=True)
class Question:
    type: Literal["predicate", "choice", "score"]
    name: str | None
    instructions: tuple[Part, ...]
    options: tuple[Option, ...]
    """Those of a predicate are True and False, in that order."""


def read_questions(value: object) -> list[Question]:
    listed = _list(value, "questions", 1, MAX_QUESTIONS)
    return [read_question(question, f"questions[{index}]") for index, question in enumerate(listed)]


def read_question(value: object, name: str) -> Question:
    """`name` is how messages refer to it. A field that is None counts as absent."""
    if not isinstance(value, Mapping):
        raise _wrong(name, "an object with a type and instructions", value)
    kind: Any = value.get("type")
    if not isinstance(kind, str) or kind not in _OPTIONS_KEY:
        message = f"{name}.type must be predicate, choice or score, not {describe(kind)}.{_hint(kind, _OPTIONS_KEY)}"
        raise FieldError(message, f"{name}.type")
    key = _OPTIONS_KEY[kind]
    fields = _fields(value, name, ["type", "name", "instructions", *filter(None, [key])])
    options = (Option(True), Option(False)) if key is None else _options(fields.get(key), f"{name}.{key}", kind)
    instructions = _instructions(fields.get("instructions"), f"{name}.instructions")
    return Question(value["type"], _optional_text(fields, "name", name), instructions, options)


def _instructions(value: object, name: str) -> tuple[Part, ...]:
    if isinstance(value, str):
        parts: list[Part] = [_text(value, name)]
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise _wrong(name, "a string or a list of parts", value)
    else:
        parts = [_part(part, f"{name}[{index}]") for index, part in enumerate(_list(value, name, 1, MAX_PARTS))]
    if all(isinstance(part, str) and not part.strip() for part in parts):
        raise FieldError(f"{name} is empty. Write the question there.", name)
    return tuple(parts)


def _part(value: object, name: str) -> Part:
    if not isinstance(value, Mapping):
        raise _wrong(name, "an object", value)
    match kind := value.get("type"):
        case "input_text":
            return _text(_fields(value, name, ["type", "text"]).get("text"), f"{name}.text")
        case "input_json":
            return json_text(_fields(value, name, ["type", "data"]).get("data"), f"{name}.data")
        case "input_image":
            if (image := _fields(value, name, ["type", "image_url", "detail"]).get("image_url")) is None:
                raise _wrong(f"{name}.image_url", "an image", image)
            return {"type": "image", "image": image}
    raise _wrong(f"{name}.type", "input_text, input_image or input_json", kind)


def _options(value: object, name: str, kind: str) -> tuple[Option, ...]:
    key = "value" if kind == "choice" else "label"
    options: dict[str | bool, Option] = {}
    for index, item in enumerate(_list(value, name, 2, MAX_OPTIONS)):
        place = f"{name}[{index}]"
        fields = _fields(item, place, [key, "description"]) if isinstance(item, Mapping) else {key: item}
        given = fields.get(key)
        if not (kind == "choice" and isinstance(given, bool)):
            given = _text(given, f"{place}.{key}", "a string or a boolean" if kind == "choice" else "a string")
        if given in options:
            raise FieldError(f"{name} has the {key} {describe(given)} twice.", f"{place}.{key}")
        options[given] = Option(given, _optional_text(fields, "description", place))
    return tuple(options.values())


def _list(value: object, name: str, least: int, most: int) -> list[Any]:
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise _wrong(name, "a list", value)
    if not least <= len(items := list(islice(value, most + 1))) <= most:
        count = len(value) if isinstance(value, Sequence) else len(items) if len(items) < least else "more"
        raise FieldError(f"{name} must have {least} to {most} items, but it has {count}.", name)
    return items


def _fields(value: Mapping[Any, Any], name: str, known: list[str]) -> dict[str, Any]:
    fields = {key: item for key, item in value.items() if item is not None}
    for key in fields:
        if key not in known:
            hint = _hint(key, known) or f" Its fields are {', '.join(known)}."
            raise FieldError(f"{name} has the unknown field {describe(key)}.{hint}", f"{name}.{str(key)[:40]}")
    return fields


def _optional_text(fields: dict[str, Any], key: str, name: str) -> str | None:
    return _text(fields[key], f"{name}.{key}") if key in fields else None


def _text(value: object, name: str, expected: str = "a string") -> str:
    if not isinstance(value, str):
        raise _wrong(name, expected, value)
    try:
        utf8(value, name)
    except ValueError as error:
        raise FieldError(str(error), name) from None
    return str(value)


def _hint(given: object, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(given[:40].lower(), list(known), 1) if isinstance(given, str) else []
    return "".join(f" Did you mean {match}?" for match in matches)


def _wrong(name: str, expected: str, value: object) -> FieldError:
    found = "but it is missing" if value is None else f"not {describe(value)}"
    return FieldError(f"{name} must be {expected}, {found}.", name)

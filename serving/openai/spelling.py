"""Reads numbers, booleans and missing values as tables and people spell them. Ranges are checked later.

A column of integers with a gap becomes floats in pandas, the gap becomes NaN, and a CSV file makes text of everything.
Each reader takes a field's name and value, and raises ValueError if the value could mean two things. A reader that
returns `Any` leaves a value of the wrong form as it is, for the check that knows what belongs there.
"""

import json
import math
import re
from collections.abc import Container, Mapping
from typing import Any

from hybridlm.engine import describe

_EMPTY_CELLS = ("", "nan", "none", "null", "<na>", "na", "n/a", "#n/a")
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_DIGITS = re.compile(r"[+-]?[0-9]{1,40}")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_FIRST_INEXACT = 2**53  # from here on, a float stands for several integers


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are null or NaN."""
    return {name: value for name, value in fields.items() if value is not None and not _is_nan(value)}


def without_gaps(fields: Mapping[str, Any], cells: Container[str]) -> dict[str, Any]:
    """Of those that are `present`, without the `cells` whose text says that they are empty."""
    return {name: value for name, value in present(fields).items() if name not in cells or not _is_empty_cell(value)}


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_empty_cell(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in _EMPTY_CELLS


def number(name: str, value: Any, kind: str = "a number") -> int | float:
    if isinstance(value, str):
        if _DIGITS.fullmatch(text := value.strip()):
            return int(text)
        if _DECIMAL.fullmatch(text):
            return float(text)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return value
    has_comma = isinstance(value, str) and "," in value
    hint = " A comma could mark decimals or thousands, so write the number without one." if has_comma else ""
    raise ValueError(f"{name} must be {kind}, not {_quoted(value)}.{hint}")


def integer(name: str, value: Any) -> int:
    read = number(name, value, "a whole number")
    if isinstance(read, int):
        return read
    if isinstance(value, str) and _MAYBE_THOUSANDS.fullmatch(value.strip()):
        raise ValueError(f"{name} is {_quoted(value)}, whose point could mark decimals or thousands. Leave it out.")
    if not read.is_integer():
        raise ValueError(f"{name} must be a whole number, not {_quoted(value)}.")
    if abs(read) >= _FIRST_INEXACT:
        raise ValueError(f"{name} is {_quoted(value)}, a float that may have lost digits. Write it as an integer.")
    return int(read)


def boolean(name: str, value: Any, hint: str = "") -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if word not in (*_TRUE, *_FALSE):
        raise ValueError(f"{name} must be true or false, not {_quoted(value)}.{hint}")
    return word in _TRUE


def switch_for_logprobs(name: str, value: Any) -> bool:
    return boolean(name, value, " In a chat, top_logprobs takes the count.")


def token_ids(name: str, value: Any) -> list[int]:
    value = _unquoted(name, value, "[")
    if not isinstance(value, list):
        return [integer(name, value)]
    each = f"Each token id in {name}"
    return value if set(map(type, value)) <= {int} else [integer(each, token) for token in value]


def biases(name: str, value: Any) -> Any:
    value = _unquoted(name, value, "{")
    if not isinstance(value, dict):
        return value
    by_token: dict[int, float] = {}
    # Parquet gives every row the keys of all rows, with null for those that it lacks.
    for key, spelled in present(value).items():
        token, bias = integer(f"Each token id in {name}", key), number(f"Each value in {name}", spelled)
        if by_token.setdefault(token, bias) != bias:
            raise ValueError(f"{name} has two values for token {token}.")
    return by_token


def prompts(name: str, value: Any) -> list[str | list[int]]:
    """Text stays text, even if it spells a number."""
    many = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if not all(isinstance(each, str | list) for each in many):
        raise ValueError("prompt must be a string, a list of token ids, or a list of those.")
    return [token_ids(name, each) if isinstance(each, list) else each for each in many]


def _unquoted(name: str, value: Any, opening: str) -> Any:
    """A cell holds a list or an object as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(opening):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise ValueError(f"{name} is the text {_quoted(value)}, which is not valid JSON.") from None


def _quoted(value: object) -> str:
    return json.dumps(value) if isinstance(value, bool) else describe(value)


def messages(_: str, value: Any) -> Any:
    """Null content is an empty message. NaN is a text that went missing, which only an assistant may lack."""
    return [_without_nan(each) for each in value] if isinstance(value, list) else value


def template_variables(_: str, value: Any) -> Any:
    """Only the template knows the other variables' types, and it may tell null from absent."""
    return _with_switch(_without_nan(value), "enable_thinking")


def constraint(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {describe(value)}.")
    return {key: each for key, each in present(_with_switch(value, "json_object")).items() if each is not False}


def tools(_: str, value: Any) -> Any:
    return [_tool(each) for each in value] if isinstance(value, list) else value


def _tool(value: Any) -> Any:
    """The model reads the rest of a tool as it is written."""
    match value:
        case {"function": {"strict": strict} as function} if strict is not None:
            return value | {"function": _with_switch(function, "strict")}
    return value


def _without_nan(value: Any) -> Any:
    return {key: each for key, each in value.items() if not _is_nan(each)} if isinstance(value, dict) else value


def _with_switch(value: Any, name: str) -> Any:
    """An object with its member `name` read as a boolean, or left out if that is a gap."""
    if not isinstance(value, dict):
        return value
    if without_gaps({name: value.get(name)}, [name]):
        return value | {name: boolean(name, value[name])}
    return {key: each for key, each in value.items() if key != name}

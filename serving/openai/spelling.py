"""Reads numbers, booleans and missing values as tables and people spell them. Ranges are checked later.

A column of integers with a gap becomes floats in pandas, the gap becomes NaN, and a CSV file makes text of everything.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from hybridlm.engine import describe

type _Reader = Callable[[str, Any], Any]

_EMPTY_CELLS = ("", "nan", "none", "null", "<na>", "na", "n/a", "#n/a")
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_DIGITS = re.compile(r"[+-]?[0-9]{1,40}")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_FIRST_INEXACT = 2**53  # from here on, a float stands for several integers


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are null or NaN."""
    return {name: value for name, value in fields.items() if value is not None and not _is_nan(value)}


def plainly_spelled(fields: Mapping[str, Any], *, is_chat: bool) -> dict[str, Any]:
    """A body as a clean line has it. A value that could mean two things is a ValueError."""
    return _read(fields, {**_BODY, "logprobs": _switch_for_logprobs if is_chat else _integer})


def _read(fields: Mapping[str, Any], readers: Mapping[str, _Reader]) -> dict[str, Any]:
    plain = present(fields)
    for name in [name for name in plain if name in readers]:
        if readers[name] is not _prompt and _is_empty_cell(plain[name]):  # any text is a prompt
            del plain[name]
        else:
            plain[name] = readers[name](name, plain[name])
    return plain


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_empty_cell(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in _EMPTY_CELLS


def _number(name: str, value: Any, kind: str = "a number") -> int | float:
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


def _integer(name: str, value: Any) -> int:
    number = _number(name, value, "a whole number")
    if isinstance(number, int):
        return number
    if isinstance(value, str) and _MAYBE_THOUSANDS.fullmatch(value.strip()):
        raise ValueError(f"{name} is {_quoted(value)}, whose point could mark decimals or thousands. Leave it out.")
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {_quoted(value)}.")
    if abs(number) >= _FIRST_INEXACT:
        raise ValueError(f"{name} is {_quoted(value)}, a float that may have lost digits. Write it as an integer.")
    return int(number)


def _boolean(name: str, value: Any, hint: str = "") -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if word not in (*_TRUE, *_FALSE):
        raise ValueError(f"{name} must be true or false, not {_quoted(value)}.{hint}")
    return word in _TRUE


def _switch_for_logprobs(name: str, value: Any) -> bool:
    return _boolean(name, value, " In a chat, top_logprobs takes the count.")


def _token_ids(name: str, value: Any) -> list[int]:
    value = _unquoted(name, value, "[")
    if not isinstance(value, list):
        return [_integer(name, value)]
    each = f"Each token id in {name}"
    return value if set(map(type, value)) <= {int} else [_integer(each, token) for token in value]


def _biases(name: str, value: Any) -> Any:
    value = _unquoted(name, value, "{")
    if not isinstance(value, dict):
        return value
    biases: dict[int, float] = {}
    # Parquet gives every row the keys of all rows, with null for those that it lacks.
    for key, spelled in present(value).items():
        token, bias = _integer(f"Each token id in {name}", key), _number(f"Each value in {name}", spelled)
        if biases.setdefault(token, bias) != bias:
            raise ValueError(f"{name} has two values for token {token}.")
    return biases


def _prompt(name: str, value: Any) -> Any:
    """Text stays text, even if it spells a number."""
    if not isinstance(value, list) or not value:
        return value
    if not isinstance(value[0], str | list):
        return _token_ids(name, value)
    return [_token_ids(name, each) if isinstance(each, list) else each for each in value]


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


def _object(**readers: _Reader) -> _Reader:
    """What is no object stays as it is, for the check that knows what belongs there."""
    return lambda _, value: _read(value, readers) if isinstance(value, dict) else value


def _list(reader: _Reader) -> _Reader:
    return lambda name, value: [reader(name, each) for each in value] if isinstance(value, list) else value


def _message(_: str, value: Any) -> Any:
    """Null content is an empty message. NaN is a text that went missing, which only an assistant may lack."""
    return {key: each for key, each in value.items() if not _is_nan(each)} if isinstance(value, dict) else value


def _template_variables(_: str, value: Any) -> Any:
    """Only the template knows the other variables' types, and it may tell null from absent."""
    if not isinstance(value, dict):
        return value
    others = {name: each for name, each in value.items() if name != "enable_thinking" and not _is_nan(each)}
    return others | _read({"enable_thinking": value.get("enable_thinking")}, {"enable_thinking": _boolean})


def _tool(_: str, value: Any) -> Any:
    """The model reads the rest of a tool as it is written."""
    match value:
        case {"function": {"strict": strict, **others} as function} if strict is not None:
            plain = _read({"strict": strict}, {"strict": _boolean})
            return value | {"function": function | plain if plain else others}
    return value


_INTEGERS = (
    *("n", "max_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed", "best_of"),
    *("top_logprobs", "prompt_logprobs", "prompt_logprob_start"),
)
_NUMBERS = (
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "length_penalty"),
)
_BOOLEANS = (
    *("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "stream", "echo", "use_beam_search"),
    *("add_generation_prompt", "continue_final_message", "parallel_tool_calls"),
)
_BODY: Mapping[str, _Reader] = MappingProxyType(
    {
        **dict.fromkeys(_INTEGERS, _integer),
        **dict.fromkeys(_NUMBERS, _number),
        **dict.fromkeys(_BOOLEANS, _boolean),
        "stop_token_ids": _token_ids,
        "allowed_token_ids": _token_ids,
        "logit_bias": _biases,
        "prompt": _prompt,
        "messages": _list(_message),
        "tools": _list(_tool),
        "chat_template_kwargs": _template_variables,
        "structured_outputs": _object(json_object=_boolean),
    }
)

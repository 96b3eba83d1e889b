"""Checks of single values, and the pieces of their error messages. No message grows with the prompt."""

import difflib
import reprlib
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

_MAX_QUOTED = 200


class FieldError(ValueError):
    """`param` is the path to the field at fault, such as `questions[3].choices`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        result = int(value)
        if minimum <= result and (maximum is None or result <= maximum):
            return result
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise ValueError(f"{name} must be an integer {bounds}, got {reprlib.repr(value)}.")


def number(
    name: str, value: Any, *, above: float | None = None, at_least: float | None = None, at_most: float | None = None
) -> float:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if is_real and abs(value if isinstance(value, int) else float(value)) <= sys.float_info.max:
        result = float(value)
        if (
            (above is None or result > above)
            and (at_least is None or result >= at_least)
            and (at_most is None or result <= at_most)
        ):
            return result
    limits = (("above", above), ("at least", at_least), ("at most", at_most))
    bounds = "".join(f", {words} {limit}" for words, limit in limits if limit is not None)
    raise ValueError(f"{name} must be a finite number{bounds}, got {reprlib.repr(value)}.")


def boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {reprlib.repr(value)}.")


def unsupported(kind: str, name: str, known: Iterable[str]) -> ValueError:
    hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1))
    return ValueError(f"The {kind} {name} is not supported.{hint}")


def describe(value: object) -> str:
    """The value if it is a small scalar, else its type."""
    if isinstance(value, str):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def summarize(error: Exception) -> str:
    message = str(error)
    return f"{type(error).__name__}: {message[:_MAX_QUOTED]}{'...' if len(message) > _MAX_QUOTED else ''}"


def too_long(limit: int, count: int | None = None) -> ValueError:
    """`count` is None when counting stopped early."""
    size = f"more than {limit}" if count is None else count
    return ValueError(
        f"The prompt has {size} tokens, but max_model_len leaves room for {limit}. "
        "Shorten the prompt, or raise max_model_len if the model allows more."
    )


def utf8(text: str, name: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate at character {error.start}.") from None

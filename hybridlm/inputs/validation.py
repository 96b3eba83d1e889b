"""Checks of single values, with errors that name the setting."""

import difflib
import reprlib
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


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

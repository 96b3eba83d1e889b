"""Typed values as text and as JSON."""

import base64
import datetime
import json
import math
from collections.abc import Mapping
from decimal import Decimal

import numpy as np


class Number(str):
    """A JSON number as its file spells it, since a float would change 1.10 and round long numbers."""


def cell_text(value: object) -> str:
    """How a value reads in a prompt or a CSV file. Null and NaN are empty, and nested values are JSON."""
    match value:
        case None:
            return ""
        case str():
            return str(value)
        case bool() | np.bool_():
            return "true" if value else "false"
        case float() | np.floating():
            return "" if math.isnan(value) else str(value)
        case Decimal():
            return format(value, "f")
        case bytes():
            return base64.b64encode(value).decode()
        case np.datetime64():
            return cell_text(value.item() if isinstance(value.item(), datetime.date) else value.astype("M8[us]").item())
        case Mapping() | list() | tuple() | np.ndarray():
            return json_text(value)
    return str(value)


def json_text(value: object) -> str:
    """A value as JSON, with every digit of its numbers. What JSON has no type for becomes a string."""
    match value:
        case None:
            return "null"
        case float() | np.floating() if not math.isfinite(value):
            return "null" if math.isnan(value) else f'"{value}"'
        case Number() | int() | float() | Decimal() | np.bool_() | np.integer() | np.floating():
            return cell_text(value)
        case Mapping():
            return "{" + ", ".join(f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items()) + "}"
        case list() | tuple() | np.ndarray():
            return "[" + ", ".join(map(json_text, value)) + "]"
    return json.dumps(cell_text(value), ensure_ascii=False)

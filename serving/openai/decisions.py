"""The body of a request for decisions, checked as far as that needs no model, and its reply."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from hybridlm import Decision
from hybridlm.engine import Question, check_cache_salt, describe, read_input, read_questions, unsupported
from serving.openai import spelling
from serving.openai.errors import ApiError, as_api_error

_FIELDS = ("model", "input", "questions", "prompt_cache_key", "prompt_cache_options", "safety_identifier", "cache_salt")
_CACHE_OPTIONS = ("mode", "ttl")


class DecisionBody(NamedTuple):
    model: str | None
    messages: list[dict[str, Any]]
    questions: list[Question]
    cache_salt: str | None
    """It stands for the body's `prompt_cache_key` too."""


def read_decision_body(fields: Mapping[str, Any]) -> DecisionBody:
    """Raises ApiError with the first fault, which names its field. A null counts as a field that is left out."""
    fields = spelling.present(fields)
    try:
        _refuse_unknown(fields, _FIELDS)
        for name in (name for name in ("input", "questions") if name not in fields):
            raise ApiError(f"The body has no {name}.", param=name)
        for name in ("model", "prompt_cache_key", "safety_identifier"):
            _check_string(name, fields.get(name))
        _check_cache_options(fields.get("prompt_cache_options", {}))
        salt = _salt(fields.get("cache_salt"), fields.get("prompt_cache_key"))
        return DecisionBody(fields.get("model"), read_input(fields["input"]), read_questions(fields["questions"]), salt)
    except ValueError as error:
        raise as_api_error(error) from None


def decision_reply(decision: Decision, model_name: str) -> dict[str, Any]:
    return asdict(decision) | {"model": model_name}


def _salt(cache_salt: str | None, key: str | None) -> str | None:
    """On this route, OpenAI's key partitions the cache. Only a caller who knows the salt can name one of its parts."""
    check_cache_salt(cache_salt)
    return json.dumps([cache_salt, key]) if key else cache_salt


def _check_cache_options(options: object) -> None:
    """They are hints, as in a chat: a prefix is cached whatever they say, until its memory is needed."""
    name = "prompt_cache_options"
    if not isinstance(options, dict):
        raise ApiError(f"{name} must be an object, not {describe(options)}.", param=name)
    _refuse_unknown(spelling.present(options), _CACHE_OPTIONS, f"{name}.")
    _check_string(f"{name}.ttl", options.get("ttl"))
    if (mode := options.get("mode")) not in (None, "implicit", "explicit"):
        raise ApiError(f"{name}.mode must be implicit or explicit, not {describe(mode)}.", param=f"{name}.mode")


def _refuse_unknown(fields: Mapping[str, Any], known: tuple[str, ...], prefix: str = "") -> None:
    for path in (prefix + name[:100] for name in fields if name not in known):
        raise ApiError(str(unsupported("decisions field", path, (prefix + each for each in known))), param=path)


def _check_string(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise ApiError(f"{name} must be a string, not {describe(value)}.", param=name)

"""Failures in the form that OpenAI's clients read."""

import re
from typing import Any

from hybridlm.engine import FieldError
from serving.openai.fields import NAMES

_MAX_MESSAGE = 2000
_TOO_LONG = ("max_model_len leaves room", "too long for max_model_len", "do not fit max_model_len")
_TYPES = ((401, "authentication_error"), (429, "rate_limit_error"))
# A field such as `n` or `prompt` is also a word, so it counts only where the message is about it.
_FIELD = re.compile(r"(?:^|^Prompt \d+: |^Each of )([a-z_]+)|\b([a-z]+(?:_[a-z]+)+|messages(?=\[))")


class ApiError(ValueError):
    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else dict(_TYPES).get(self.status, "invalid_request_error")
        message = str(self)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()  # JSON has no lone surrogates
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: ValueError) -> ApiError:
    """The engine's messages name what is wrong, by the names that a body has."""
    if isinstance(error, ApiError):
        return error
    message = str(error)
    named = (first or later for first, later in _FIELD.findall(message[:_MAX_MESSAGE]))
    param = error.param if isinstance(error, FieldError) else next((name for name in named if name in NAMES), None)
    is_too_long = any(words in message for words in _TOO_LONG)
    return ApiError(message, param=param, code="context_length_exceeded" if is_too_long else None)

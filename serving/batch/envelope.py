"""What a line holds around its request's body: `custom_id`, `method` and `url`."""

import json
from typing import Any

from hybridlm.engine import describe, summarize, unsupported, utf8
from serving.batch.lines import MAX_LINE, Line
from serving.batch.spelling import plainly_spelled, present

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
KEYS = ("custom_id", "method", "url", "body")


class BadLine(ValueError):
    """With the `code` of its error row. Any other ValueError about a line is an `invalid_request`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def parse(line: Line) -> dict[str, Any]:
    if line.text is None:
        raise BadLine("line_too_long", f"It has more than the limit of {MAX_LINE:,} characters.")
    try:
        envelope = json.loads(line.text)
    except json.JSONDecodeError as error:
        _check_encoding(line.text)
        raise BadLine("invalid_json_line", f"It is not valid JSON. {error.msg}: column {error.colno}.") from None
    except (ValueError, RecursionError) as error:
        raise BadLine("invalid_json_line", f"Its JSON cannot be read. {summarize(error)}") from None
    if not isinstance(envelope, dict):
        raise BadLine("invalid_json_line", f"It must be a JSON object, not {describe(envelope)}.")
    return envelope


def read_custom_id(envelope: dict[str, Any]) -> str:
    custom_id = envelope.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        found = "it has none" if custom_id is None else f"it is {describe(custom_id)}"
        raise BadLine("invalid_custom_id", f"custom_id must be a non-empty string, but {found}.")
    try:
        utf8(custom_id, "custom_id")
    except ValueError as error:
        raise BadLine("invalid_custom_id", f"{error} Is the file saved as UTF-8?") from None
    return custom_id


def read_body(line: Line, envelope: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether it is a chat, and its body as a clean line has it."""
    _check_encoding(line.text or "")
    envelope = present(envelope)
    method, url, body = envelope.get("method", ""), envelope.get("url"), envelope.get("body")
    if not isinstance(method, str) or method.strip().upper() not in ("", "POST"):
        raise ValueError(f"method must be 'POST', not {describe(method)}.")
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise BadLine("invalid_url", f"url must be {CHAT_URL} or {COMPLETIONS_URL}, not {describe(url)}.")
    if not isinstance(body, dict):
        raise ValueError(f"body must be a JSON object, not {describe(body)}.")
    for key in envelope:
        if key not in KEYS:
            raise ValueError(f"{unsupported('key', key[:100], KEYS)} A request's settings go in its body.")
    return url == CHAT_URL, plainly_spelled(body, is_chat=url == CHAT_URL)


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"It has bytes that are not valid text, at column {error.start + 1}. Save the file as UTF-8."
        raise BadLine("invalid_encoding", message) from None

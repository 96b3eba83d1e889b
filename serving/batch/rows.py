"""The rows of OpenAI's batch output."""

import json
from typing import Any

from hybridlm.engine import summarize
from serving.batch.envelope import BadLine
from serving.batch.stamp import STAMP_KEY, Stamp

_MAX_MESSAGE = 2000


def row_start(stamp: Stamp) -> bytes:
    """How every row of a job begins. It tells whose a torn row was, even if that is all the file holds."""
    return json.dumps({"id": f"batch_req_{stamp.job}_"}).removesuffix('"}').encode()


def request_id(stamp: Stamp, number: int) -> str:
    return f"{stamp.job}_{number}"


def answer_row(stamp: Stamp, number: int, custom_id: str | None, body: dict[str, Any]) -> dict[str, Any]:
    response = {"status_code": 200, "request_id": f"req_{request_id(stamp, number)}", "body": body}
    return _row(stamp, number, custom_id, response, None)


def error_row(stamp: Stamp, number: int, custom_id: str | None, error: Exception) -> dict[str, Any]:
    code = error.code if isinstance(error, BadLine) else "invalid_request"
    message = str(error)[:_MAX_MESSAGE] if isinstance(error, ValueError) else summarize(error)
    message = message.encode(errors="backslashreplace").decode()  # strict JSON parsers refuse a lone surrogate
    return _row(stamp, number, custom_id, None, {"code": code, "message": f"Line {number}: {message}", "line": number})


def _row(stamp: Stamp, number: int, custom_id: str | None, response: object, error: object) -> dict[str, Any]:
    return {
        "id": f"batch_req_{request_id(stamp, number)}",
        "custom_id": custom_id,
        "response": response,
        "error": error,
        STAMP_KEY: stamp.for_line(number),
    }

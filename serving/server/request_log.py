"""One line in the log for each request. It holds none of the prompt's or the answer's text."""

import json
import logging
import re
import time
from collections.abc import Mapping

from hybridlm.engine import Request

logger = logging.getLogger(__name__)

_PLAIN = re.compile(r"[\w./:,-]+", re.ASCII)
_MAX_VALUE_LENGTH = 256


def num_prompt_tokens(request: Request) -> int:
    """Those of a decision are the ones that its reply reports: the input, its questions and their options."""
    return request.num_tree_tokens if request.questions else len(request.prompt.token_ids)


def log_request(origin: Mapping[str, object], request: Request, end: str | None) -> None:
    """`end` is given for a request whose call ended before it did."""
    sequences, metrics = request.sequences, request.metrics
    if request.candidates is not None:
        end = end or request.end_of_scoring()
    _log(
        "Request",
        {
            "id": request.request_id,
            **origin,
            "end": end or ",".join(sorted({each.finish_reason or "abort" for each in sequences})),
            "prompt_tokens": num_prompt_tokens(request),
            "cached_tokens": request.num_cached_tokens,
            "completion_tokens": 0 if request.candidates is not None else sum(len(each.answer) for each in sequences),
            "miss": metrics.miss_reason or "none",
            "queue_ms": _milliseconds(metrics.arrival_time, metrics.first_scheduled_time),
            "first_token_ms": _milliseconds(metrics.arrival_time, metrics.first_token_time),
            "total_ms": _milliseconds(request.arrived_at, time.monotonic()),
        },
    )


def log_unbuilt(origin: Mapping[str, object], request_id: str) -> None:
    _log("Request", {"id": request_id, **origin, "end": "abort"})


def log_refusal(origin: Mapping[str, object], status: int | str) -> None:
    """Without the cause, which may quote the request."""
    _log("Error", {**origin, "status": status})


def _milliseconds(start: float, end: float | None) -> int | None:
    return None if end is None else round(1000 * (end - start))


def _log(kind: str, fields: Mapping[str, object]) -> None:
    logger.info("%s %s", kind, " ".join(f"{name}={_quoted(each)}" for name, each in fields.items() if each is not None))


def _quoted(value: object) -> str:
    """A client chooses some values, and must not be able to forge a field or a line."""
    text = str(value)[:_MAX_VALUE_LENGTH]
    return text if _PLAIN.fullmatch(text) else json.dumps(text)

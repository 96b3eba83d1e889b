"""Questions of each type, and decisions over HTTP in the form of Python's."""

from dataclasses import asdict

import openai
import pytest

COLORS = [{"value": "red"}, {"value": "white", "description": "like snow"}]
ASKED = [
    {"type": "choice", "name": "color", "instructions": "What is the color?", "choices": COLORS},
    {"type": "predicate", "instructions": [{"type": "input_json", "data": {"color": "red"}}]},
    {"type": "score", "name": "", "instructions": "How dear?", "levels": [{"label": "low"}, {"label": "high"}]},
    {"type": "choice", "instructions": "In stock?", "choices": [{"value": "true"}, {"value": True}, {"value": False}]},
]


def over_http(server, given, questions=ASKED, **fields):
    """With the `openai` client, which does not check a reply unless we ask it to."""
    reply = server.openai().decisions.with_raw_response.create(model="", input=given, questions=questions, **fields)
    checked = openai.types.Decision.model_validate_json(reply.text, strict=True, extra="forbid")
    assert reply.parse().to_dict() == checked.model_dump()
    return checked.model_dump()


def assert_same(served, local):
    """`served` is a decision or its JSON. Other steps' shapes round otherwise, so numbers may differ a little."""

    def roughly(value):
        if isinstance(value, dict):
            return {key: roughly(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(roughly, value))
        return pytest.approx(value, rel=1e-2, abs=1e-9) if isinstance(value, float) else value

    served = served if isinstance(served, dict) else asdict(served)
    assert served["answers"] == roughly(asdict(local)["answers"])
    assert served["usage"]["input_tokens"] == served["usage"]["total_tokens"] == local.usage.input_tokens

"""The key by which a window's lines are sorted."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from serving.openai.body import Body
from serving.openai.decisions import DecisionBody

_MAX_KEY = 1 << 20


def prefix_key(body: Body | DecisionBody, marker: str | None) -> bytes:
    """Sorts lines with a common prefix next to one another.

    It follows the order in which a prompt is rendered, without the cost of rendering it or of decoding an image. Sorted
    text is a depth-first walk of the prompts' tree.
    """
    if isinstance(body, DecisionBody):  # its input is rendered as a chat is, and its questions follow
        pieces = _chat({"cache_salt": body.cache_salt}, body.messages)
    elif body.reading.is_chat:
        pieces = _chat(body.chat_options, body.prompts[0])
    else:
        prompt = body.prompts[0]
        pieces = [_digest(prompt["cache_salt"]), str(prompt.get("prompt") or prompt.get("prompt_token_ids"))]
    text = "".join(pieces)
    return (text.replace(marker, "") if marker else text)[:_MAX_KEY].encode(errors="surrogatepass")


def _chat(options: dict[str, Any], messages: Any) -> list[str]:
    head = [options.get(name) for name in ("cache_salt", "chat_template", "tools")]
    messages = messages if isinstance(messages, list) else []
    return [_digest(head), *(piece for message in messages for piece in _message(message))]


def _message(message: Any) -> Iterator[str]:
    """Its form has not been checked yet."""
    if not isinstance(message, dict):
        return
    yield f"\0{message.get('role')}\0"
    content = message.get("content") or ""
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        yield text if isinstance(text, str) else _digest(part)
    if message.get("tool_calls"):
        yield _digest(message["tool_calls"])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

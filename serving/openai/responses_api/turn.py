"""One request for a response: its body, read together with the turns before it."""

from collections.abc import Mapping
from typing import Any

from hybridlm.engine import check_count
from serving.openai import spelling
from serving.openai.errors import ApiError
from serving.openai.responses_api.body import chat_settings, member, repeated_settings
from serving.openai.responses_api.events import Events
from serving.openai.responses_api.history import History
from serving.openai.responses_api.items import as_messages, new_id, read_items
from serving.openai.responses_api.store import Store
from serving.openai.responses_api.tools import Tools


class Turn:
    def __init__(self, fields: Mapping[str, Any], body_bytes: int, model: str, store: Store) -> None:
        """Raises ValueError with the first fault, which names its field."""
        fields = spelling.present(fields)
        self.id = new_id("resp")
        self.stream, self.background, self.stored = (
            spelling.boolean(name, fields.get(name, name == "store")) for name in ("stream", "background", "store")
        )
        if self.background and not (self.stored or self.stream):
            raise ApiError("background needs store or stream, or the answer could not be read.", param="background")
        tools = Tools(member(fields, "tools", list) or [])
        self._settings = chat_settings(fields, tools)
        self._instructions = member(fields, "instructions", str)
        self._may_truncate = fields.get("truncation") == "auto"

        history, previous = History(store), member(fields, "previous_response_id", str)
        self.conversation = _conversation_id(fields)
        if previous and self.conversation:
            raise ApiError("Give previous_response_id or conversation, not both.", param="conversation")
        self.earlier = history.up_to_response(previous) if previous else []
        self.earlier += history.of_conversation(self.conversation) if self.conversation else []
        self.input = read_items(fields.get("input", []), "input", history.output_item)
        self._prompt = self.earlier + self.input
        if not self._prompt and not self._instructions:
            raise ApiError("The body has no input.", param="input")
        check_count(self._prompt, "input")
        self.cache_salt = fields.get("cache_salt", history.cache_salt)
        self.size = body_bytes + history.size
        if self.stored or self.conversation:
            store.check_size(self.size, "input")

        head = {
            "id": self.id,
            "object": "response",
            "model": model,
            "background": self.background,
            "store": self.stored,
        }
        head["conversation"] = {"id": self.conversation} if self.conversation else None
        self.events = Events(head | repeated_settings(fields), tools)

    def chat_body(self) -> dict[str, Any]:
        return self._settings | {
            "messages": as_messages(self._instructions, self._prompt),
            "cache_salt": self.cache_salt,
        }

    def shorten(self) -> bool:
        """Drops the older half of the user's turns, if the body allows that and there are two or more.

        With half gone, few attempts are needed, and the next turns share a prefix instead of each losing a little.
        """
        starts = [place for place, item in enumerate(self._prompt) if item.get("role") == "user"]
        if not self._may_truncate or len(starts) < 2:
            return False
        cut = starts[len(starts) // 2]
        directions = [item for item in self._prompt[:cut] if item.get("role") in ("system", "developer")]
        self._prompt = directions + self._prompt[cut:]
        kept = set(map(id, self._prompt))
        self.earlier = [item for item in self.earlier if id(item) in kept]
        return True


def _conversation_id(fields: Mapping[str, Any]) -> str | None:
    match fields.get("conversation"):
        case None:
            return None
        case str(key) | {"id": str(key)}:
            return key
    raise ApiError("conversation must be an id, or an object with an id.", param="conversation")

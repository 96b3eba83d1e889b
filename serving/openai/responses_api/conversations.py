"""Conversations: stored lists of items, which responses read and extend."""

import json
import time
from collections.abc import Mapping
from typing import Any

from hybridlm.engine import check_count, describe
from serving.openai.errors import ApiError
from serving.openai.responses_api.body import check_repeatable, member
from serving.openai.responses_api.history import History, as_list
from serving.openai.responses_api.items import Item, new_id, read_items
from serving.openai.responses_api.store import Entry, Store, as_entry, size_of


class Conversations:
    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        key, metadata = new_id("conv"), member(fields, "metadata", dict) or {}
        conversation = {"id": key, "object": "conversation", "created_at": int(time.time()), "metadata": metadata}
        check_repeatable(conversation)
        history = History(self._store)
        items = read_items(member(fields, "items", list) or [], "items", history.output_item)
        self._put(key, as_entry(conversation=conversation, items=items, cache_salt=history.cache_salt), "items")
        return conversation

    def retrieve(self, key: str) -> dict[str, Any]:
        return json.loads(self._entry(key)["conversation"])

    def update(self, key: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The metadata is merged, and null removes a key."""
        conversation = self.retrieve(key)
        merged = conversation["metadata"] | (member(fields, "metadata", dict) or {})
        conversation["metadata"] = {name: value for name, value in merged.items() if value is not None}
        check_repeatable(conversation)
        self._put(key, self._entry(key) | as_entry(conversation=conversation), "metadata")
        return conversation

    def delete(self, key: str) -> dict[str, Any]:
        self._entry(key)
        self._store.discard(key)
        return {"id": key, "object": "conversation.deleted", "deleted": True}

    def items(self, key: str) -> list[Item]:
        return json.loads(self._entry(key)["items"])

    def add_items(self, key: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        history = History(self._store)
        earlier = history.of_conversation(key)
        added = read_items(fields.get("items"), "items", history.output_item)
        check_count(earlier + added, "items")
        self._put(key, self._entry(key) | as_entry(items=earlier + added, cache_salt=history.cache_salt), "items")
        return as_list(added)

    def add_turn(self, key: str, items: list[Item], cache_salt: object) -> None:
        """The turn's size was checked before it began. Since then, its conversation may have been deleted."""
        if key in self._store:
            self._store.put(key, self._entry(key) | as_entry(items=self.items(key) + items, cache_salt=cache_salt))

    def item(self, key: str, item_id: str) -> Item:
        for item in self.items(key):
            if item["id"] == item_id:
                return item
        raise ApiError(f"The conversation has no item {describe(item_id)}.", status=404, code="not_found")

    def delete_item(self, key: str, item_id: str) -> dict[str, Any]:
        self.item(key, item_id)
        rest = [item for item in self.items(key) if item["id"] != item_id]
        self._store.put(key, self._entry(key) | as_entry(items=rest))
        return self.retrieve(key)

    def _entry(self, key: str) -> Entry:
        return self._store.get("conversation", key)

    def _put(self, key: str, entry: Entry, name: str) -> None:
        self._store.check_size(size_of(entry), name)
        self._store.put(key, entry)

"""Moves the cache's entries between a running engine and a folder, one part at a time."""

import logging
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hybridlm.cache.entries import Entry, put_back, take_apart
from hybridlm.cache.transfers import Block
from hybridlm.layers.vision import VisionTower
from hybridlm.loading.fingerprint import draft_fingerprint, fingerprint, vision_fingerprint
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.saved_cache.folder import Part, Reader, write_save
from hybridlm.saved_cache.parts import SavedEntries, as_parts, with_blank_draft

if TYPE_CHECKING:
    from hybridlm.engine.core import Engine

logger = logging.getLogger(__name__)


class CacheSaver:
    def __init__(
        self, model: Decoder, tower: VisionTower | None, *, caching: bool, draft: DraftLayer | None = None
    ) -> None:
        self._model = model
        self._tower = tower
        self._draft = draft
        self._caching = caching

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._model)

    @cached_property
    def _vision_fingerprint(self) -> str | None:
        return None if self._tower is None else vision_fingerprint(self._model, self._tower)

    @cached_property
    def _draft_fingerprint(self) -> str | None:
        return None if self._draft is None else draft_fingerprint(self._draft)

    def save(self, engine: "Engine", path: str | os.PathLike[str]) -> None:
        header = {
            "dtype": self._model.dtype.name,
            "model": self._fingerprint,
            "vision": self._vision_fingerprint,
            "draft": self._draft_fingerprint,
        }
        if (kv_cache_dtype := engine.runner.programs.limits.kv_cache_dtype) != "auto":
            header["kv_cache_dtype"] = kv_cache_dtype
        with engine.paused():
            write_save(_folder(path), header, as_parts(self._filled_entries(engine), engine.runner.mover.whole))

    def load(self, engine: "Engine", path: str | os.PathLike[str]) -> None:
        reader = Reader(_folder(path))
        if (dtype := reader.header["dtype"]) != self._model.dtype.name:
            raise ValueError(f"The prefix cache in {path} was saved with dtype {dtype}, not {self._model.dtype.name}.")
        theirs, ours = reader.header.get("kv_cache_dtype", "auto"), engine.runner.programs.limits.kv_cache_dtype
        if theirs != ours:
            raise ValueError(f"The prefix cache in {path} was saved with kv_cache_dtype {theirs}, not {ours}.")
        if reader.header["model"] != self._fingerprint:
            raise ValueError(f"The prefix cache in {path} was saved from another model: its weights or config differ.")
        if self._tower is not None and reader.header.get("vision") not in (None, self._vision_fingerprint):
            raise ValueError(f"The prefix cache in {path} was saved from another model: its vision tower differs.")
        reader.verify()
        if not self._caching:
            logger.warning("Nothing is loaded from %s, as enable_prefix_caching is off.", path)
            return

        same_draft = reader.header.get("draft") == self._draft_fingerprint

        def fit(part: Part) -> Part:
            own = part if same_draft else with_blank_draft(part, engine.runner.programs.block_shapes)
            return engine.runner.mover.spread(own)

        saved = SavedEntries(reader, fit)
        left_out = with_images = 0
        with engine.paused():
            for index in range(len(saved)):
                label, tokens, state = saved.read(index)
                if self._tower is None and (tokens < 0).any():
                    with_images += 1  # it could never hit, and a later save could not say which tower made it
                    continue
                block = Block("slot", 1, engine.runner.mover.pin(state))
                with engine.editing_cache() as cache:
                    left_out += not put_back(cache, label, tokens, block, partial(saved.pages_between, index))
        if self._draft is not None and not same_draft and len(saved):
            logger.warning(
                "The prefix cache in %s was saved without this draft layer. Answers are the same, "
                "but fewer drafts may be accepted after its prefixes.",
                path,
            )
        if with_images:
            logger.warning("%d prefixes in %s are left out, as this engine serves no images.", with_images, path)
        if left_out:
            logger.warning("%d of the %d prefixes in %s do not fit this engine's pools.", left_out, len(saved), path)

    def _filled_entries(self, engine: "Engine") -> Iterator[Entry]:
        entries = take_apart(engine.scheduler.cache)
        while True:
            with engine.editing_cache():
                entry = next(entries, None)
            if entry is None:
                return
            yield entry


def _folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"The path of a prefix cache must name a folder, got {path!r}.")
    return Path(path).expanduser()

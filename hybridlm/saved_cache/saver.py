"""Moves the cache's entries between a running loop and a folder, one part at a time."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hybridlm.cache import Reason
from hybridlm.cache.entries import Entry, put_back, take_apart
from hybridlm.cache.transfers import Block, new_extents
from hybridlm.loop import Loop
from hybridlm.models.decoder import Decoder
from hybridlm.models.fingerprint import fingerprint
from hybridlm.runner.pool_access import PAGE_ARRAYS, SLOT_ARRAYS
from hybridlm.saved_cache.folder import Part, Reader, Writer, writing

logger = logging.getLogger(__name__)

_PART_BYTES = 256 << 20
"""A part ends with the entry that takes it past this size. It bounds the host memory that a save or a load needs."""


class CacheSaver:
    def __init__(self, loop: Loop, model: Decoder, *, caching: bool) -> None:
        self._loop = loop
        self._model = model
        self._caching = caching

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {"dtype": self._model.dtype.name, "model": self._fingerprint}
        with self._loop.paused(), writing(_folder(path), header) as writer:
            self._write_parts(writer)

    def load(self, path: str | os.PathLike[str]) -> None:
        reader = Reader(_folder(path))
        if (dtype := reader.header["dtype"]) != self._model.dtype.name:
            raise ValueError(f"The prefix cache in {path} was saved with dtype {dtype}, not {self._model.dtype.name}.")
        if reader.header["model"] != self._fingerprint:
            raise ValueError(f"The prefix cache in {path} was saved from another model: its weights or config differ.")
        reader.verify()
        if not self._caching:
            logger.warning("Nothing is loaded from %s, as enable_prefix_caching is off.", path)
            return

        prefixes: list[np.ndarray] = []
        left_out = 0
        with self._loop.paused():
            for arrays, records in reader.parts():
                for entry in self._entries(arrays, records):
                    prefix = prefixes[entry.parent][: entry.start] if entry.start else entry.tokens[:0]
                    prefixes.append(np.concatenate([prefix, entry.tokens]))
                    with self._loop.editing_cache() as cache:
                        left_out += not put_back(cache, entry, prefix)
        if left_out:
            logger.warning("%d of the %d prefixes in %s do not fit this engine's pools.", left_out, len(prefixes), path)

    def _write_parts(self, writer: Writer) -> None:
        columns: dict[str, list[np.ndarray]] = defaultdict(list)
        records: list[dict[str, Any]] = []
        size = 0
        entries = take_apart(self._loop.scheduler.cache)
        while True:
            with self._loop.editing_cache():
                entry = next(entries, None)
            if records and (entry is None or size >= _PART_BYTES):
                part = {name: np.concatenate(arrays) for name, arrays in columns.items()}
                writer.add_part({name: array for name, array in part.items() if array.size}, records)
                columns, records, size = defaultdict(list), [], 0
            if entry is None:
                return
            pieces = [
                ("tokens", entry.tokens),
                *((name, np.asarray(array)) for name, array in entry.state.data.items()),
            ]
            for block, start, length in entry.pages:
                pieces += [(name, np.asarray(array)[start : start + length]) for name, array in block.data.items()]
            for name, piece in pieces:
                columns[name].append(piece)
                size += piece.nbytes
            records.append(
                {
                    "salt": entry.salt,
                    "parent": entry.parent,
                    "start": entry.start,
                    "length": len(entry.tokens),
                    "marked": entry.marked,
                    "reason": entry.reason.name.lower(),
                    "superseded": entry.superseded,
                }
            )

    def _entries(self, arrays: Part, records: list[dict[str, Any]]) -> Iterator[Entry]:
        def rows(names: tuple[str, ...], start: int, count: int) -> Part:
            return {name: arrays[name][start : start + count] for name in names if name in arrays}

        position = 0
        for index, record in enumerate(records):
            tokens = arrays.get("tokens", np.empty(0, np.int32))[position : position + record["length"]]
            pages = new_extents(len(tokens))
            for block, _, length in pages:
                block.data = rows(PAGE_ARRAYS, position, length)
                position += length
            state = Block("slot", 1, self._loop.runner.mover.pin(rows(SLOT_ARRAYS, index, 1)))
            reason = Reason[record["reason"].upper()]
            origin = record["salt"], record["parent"], record["start"]
            yield Entry(*origin, tokens, record["marked"], reason, record["superseded"], pages, state)


def _folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"The path of a prefix cache must name a folder, got {path!r}.")
    return Path(path).expanduser()

"""The files of a saved cache: a manifest, and the Orbax checkpoints that it names.

The manifest is replaced last and in one move, so the folder holds the old save or the new one at every moment.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hybridlm.loading.storage import restore_arrays, save_arrays, sync

FORMAT = "hybridlm prefix cache"
VERSION = 4
_READABLE_VERSIONS = (1, 2, 3, VERSION)
_MANIFEST = "manifest.json"
_DATA_NAME = re.compile(r"data-[0-9a-f]{32}")

type Part = dict[str, np.ndarray]
type Records = list[dict[str, Any]]


def write_save(folder: Path, header: dict[str, Any], parts: Iterable[tuple[Part, Records]]) -> None:
    """The save takes effect at the end. If it raises before that, the folder stays as it was."""
    check_is_ours(folder)
    data = folder.absolute() / f"data-{uuid.uuid4().hex}"
    data.mkdir(parents=True)
    try:
        written: list[dict[str, Records]] = []
        for arrays, records in parts:
            save_arrays(data / str(len(written)), arrays)
            written.append({"entries": records})
            del arrays  # before the next part is made
        files = {path.relative_to(data).as_posix(): _hash(path) for path in sorted(data.rglob("*")) if path.is_file()}
        body = {**header, "data": data.name, "parts": written, "files": files}
        draft = data / _MANIFEST
        # Version 4 adds only this key, so a save without it stays open to the releases before.
        version = VERSION if "kv_cache_dtype" in header else 3
        draft.write_text(json.dumps({"format": FORMAT, "version": version, "sha256": _hash_json(body), "body": body}))
        sync(*data.rglob("*"), data)
        os.replace(draft, folder / _MANIFEST)
    except BaseException:
        if not _is_current(folder, data):
            shutil.rmtree(data, ignore_errors=True)
        raise
    sync(folder)
    for path in folder.iterdir():
        if _DATA_NAME.fullmatch(path.name) and path.name != data.name:
            shutil.rmtree(path, ignore_errors=True)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise ValueError(f"{folder} holds no saved prefix cache: it has no {_MANIFEST}.") from None
        except ValueError:
            raise self._damaged(_MANIFEST) from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{folder} holds no saved prefix cache: its {_MANIFEST} belongs to something else.")
        if manifest.get("version") not in _READABLE_VERSIONS:
            raise ValueError(
                f"The prefix cache in {folder} has format version {manifest.get('version')!r}, and this release reads "
                f"up to version {VERSION}. Upgrade hybridlm."
            )
        if manifest.get("sha256") != _hash_json(manifest.get("body")):
            raise self._damaged(_MANIFEST)
        self.header: dict[str, Any] = manifest["body"]
        self._data = folder.absolute() / self.header["data"]

    def verify(self) -> None:
        for name, expected in self.header["files"].items():
            if not (self._data / name).is_file() or _hash(self._data / name) != expected:
                raise self._damaged(f"{self._data.name}/{name}")

    def part(self, index: int) -> Part:
        return restore_arrays(self._data / str(index))

    def _damaged(self, name: str) -> ValueError:
        return ValueError(
            f"The prefix cache in {self._folder} is truncated or corrupt: {name} is missing or not as it was saved. "
            "Nothing was loaded."
        )


def holds_a_save(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def check_is_ours(folder: Path) -> None:
    """A save replaces only an earlier save, finished or not."""
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ValueError(f"Cannot save the prefix cache to {folder}, as {path} is a file. Give a folder.")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    has_data = any(_DATA_NAME.fullmatch(name) for name in names)
    if _MANIFEST in names and not has_data and FORMAT.encode() not in (folder / _MANIFEST).read_bytes()[:100]:
        raise ValueError(f"Cannot save the prefix cache to {folder}, whose {_MANIFEST} belongs to something else.")


def _is_current(folder: Path, data: Path) -> bool:
    """An interrupt can land just after the manifest has been replaced."""
    return (folder / _MANIFEST).is_file() and data.name.encode() in (folder / _MANIFEST).read_bytes()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

"""The converted weights: a manifest, and the whole parameters under the engine's own names, stored by Orbax.

docs/models.md describes the format.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from hybridlm.loading.model_files import CONVERTED_DATA, CONVERTED_DRAFT, CONVERTED_MANIFEST, DRAFT_PREFIX, ModelFiles
from hybridlm.loading.narrow_format import NarrowFormat, order_key
from hybridlm.loading.storage import (
    NarrowReading,
    NoDraftLayerError,
    Reading,
    check_shape,
    missing_tensor,
    narrow_reading,
    restore_arrays,
    save_arrays,
)
from pallas_kernels.narrow_matmul import NarrowMatrix, Number

FORMAT = "hybridlm weights"
VERSION = 3
_WIDE_VERSION = 2
"""Written if no tensor is narrow, so that earlier releases read it too."""
_READABLE_VERSIONS = (1, _WIDE_VERSION, VERSION)
_NARROW_ARRAYS = ("codes", "scales", "zero_points", "row_scales", "order")
_SCALE_DTYPES = ("float32", "bfloat16", "float16", "uint8")
_PART_BYTES = 256 << 20
"""A part ends with the tensor that takes it past this size. It bounds the host memory for converting and loading."""


def write_weights(folder: Path, tensors: Iterable[tuple[str, np.ndarray | NarrowMatrix]]) -> None:
    """The draft layer's tensors must come last."""
    records: dict[str, Any] = {}
    for subfolder, own in groupby(tensors, lambda pair: _subfolder(pair[0])):
        records |= _write_parts(folder / subfolder, own)
    version = VERSION if any("narrow" in record for record in records.values()) else _WIDE_VERSION
    (folder / CONVERTED_MANIFEST).write_text(json.dumps({"format": FORMAT, "version": version, "tensors": records}))


def _subfolder(name: str) -> str:
    """The draft layer lies apart, so that an engine without it neither downloads nor reads it."""
    return CONVERTED_DRAFT if name.startswith(DRAFT_PREFIX) else CONVERTED_DATA


def _write_parts(folder: Path, tensors: Iterable[tuple[str, np.ndarray | NarrowMatrix]]) -> dict[str, Any]:
    records: dict[str, Any] = {}
    part: dict[str, np.ndarray] = {}
    number = 0
    for name, tensor in tensors:
        if sum(array.nbytes for array in part.values()) >= _PART_BYTES:
            _save_part(folder, number, part)
            part, number = {}, number + 1
        add = _add_narrow if isinstance(tensor, NarrowMatrix) else _add_array
        records[name] = {"part": number, "shape": tensor.shape} | add(part, name, tensor)
    _save_part(folder, number, part)
    return records


def _add_array(part: dict[str, np.ndarray], name: str, array: Any) -> dict[str, Any]:
    part[name] = np.array(array, order="C")  # not a view, which would hold its file open
    return {"crc32": _checksum(part[name])}


def _add_narrow(part: dict[str, np.ndarray], name: str, matrix: Any) -> dict[str, Any]:
    arrays = {key: array for key in _NARROW_ARRAYS if (array := getattr(matrix, key)) is not None}
    checksums = {key: _add_array(part, f"{name}.{key}", array)["crc32"] for key, array in arrays.items()}
    narrow = {"number": matrix.number, "group": matrix.group, "scale_dtype": matrix.scales.dtype.name}
    return {"narrow": narrow | {"order_key": order_key(matrix.order)}, "crc32": checksums}


def _save_part(folder: Path, number: int, part: dict[str, np.ndarray]) -> None:
    # Compression would save a fifth of the space, and double the time to load.
    save_arrays(folder / str(number), part, compress=False)


def listed_formats(files: ModelFiles) -> dict[str, NarrowFormat]:
    """Of the narrow tensors, from the manifest alone. `ConvertedWeights` refuses a manifest that this cannot read."""
    manifest = files.read_json(CONVERTED_MANIFEST)
    if manifest.get("version") != VERSION or not isinstance(records := manifest.get("tensors"), dict):
        return {}
    return {name: form for name, record in records.items() if (form := _narrow_format(record))}


def _narrow_format(record: object) -> NarrowFormat | None:
    match record:
        case {
            "narrow": {"number": "int8" | "fp8" | "int4" | "fp4" as number, "group": group, "scale_dtype": dtype},
            "crc32": {"codes": _, "scales": _, **others},
        } if dtype in _SCALE_DTYPES and (group is None or (isinstance(group, int) and group > 0)):
            optional = (key in others for key in ("zero_points", "row_scales", "order"))
            return NarrowFormat(cast(Number, number), group, jnp.dtype(dtype), *optional)
    return None


class ConvertedWeights:
    """Holds one part at a time, so read them in order. To go back to a part reads all of it again."""

    def __init__(self, files: ModelFiles, *, draft: bool = False) -> None:
        manifest = files.read_json(CONVERTED_MANIFEST)
        if manifest.get("format") != FORMAT or not isinstance(manifest.get("tensors"), dict):
            raise ValueError(
                f"{files.folder} holds no converted weights: {CONVERTED_MANIFEST} is missing or not as it was "
                "written. `hybridlm convert` makes them."
            )
        if manifest.get("version") not in _READABLE_VERSIONS:
            raise ValueError(
                f"The weights in {files.folder} have format version {manifest.get('version')!r}, and this release "
                f"reads up to version {VERSION}. Upgrade hybridlm."
            )
        self._records = manifest["tensors"]
        if draft and not any(name.startswith(DRAFT_PREFIX) for name in self._records):
            raise NoDraftLayerError(
                f"The converted weights in {files.folder} lack it. Convert the model again, from files that hold it."
            )
        self._folder = files.fetch([f"{CONVERTED_DATA}/*", *([f"{CONVERTED_DRAFT}/*"] if draft else [])])
        self._held: dict[str, np.ndarray] = {}

    def find(self, name: str, shape: tuple[int, ...]) -> Reading:
        match record := self._records.get(name):
            case {"part": int(number), "shape": [*stored], "crc32": checksum}:
                check_shape(name, tuple(stored), shape)
                if not (part := self._folder / _subfolder(name) / str(number)).is_dir():
                    raise self._damaged(part, "It is missing")
                if "narrow" not in record:
                    return Reading(f"{number:09}", lambda _: self._read(name, part, checksum))
                if (form := _narrow_format(record)) is None:
                    raise self._damaged(part, f"The format of {name} is not as it was written")
                read = partial(self._read_narrow, name, part, checksum, form.describe(shape))
                return narrow_reading(f"{number:09}", NarrowReading(form, read, record["narrow"].get("order_key")))
        raise missing_tensor(name, CONVERTED_MANIFEST)

    def _read_narrow(self, name: str, part: Path, checksums: dict[str, int], shapes: NarrowMatrix) -> NarrowMatrix:
        needed = {key: array for key in _NARROW_ARRAYS if (array := getattr(shapes, key)) is not None}
        arrays: dict[str, Any] = {key: self._read(f"{name}.{key}", part, checksums[key]) for key in needed}
        if any((arrays[key].shape, arrays[key].dtype) != (own.shape, own.dtype) for key, own in needed.items()):
            raise self._damaged(part, f"The format of {name} is not as it was written")
        return replace(shapes, **arrays)

    def _read(self, name: str, part: Path, checksum: int) -> np.ndarray:
        if name not in self._held:
            self._held = {}  # before the next one comes
            try:
                self._held = restore_arrays(part)
            except Exception as error:  # Orbax and TensorStore raise many kinds
                raise self._damaged(part, f"Orbax said: {str(error)[:200]}") from error
        if name not in self._held or _checksum(self._held[name]) != checksum:
            raise self._damaged(part, f"{name} is not as it was written")
        return self._held.pop(name)

    def _damaged(self, part: Path, detail: str) -> ValueError:
        return ValueError(f"Cannot read the weights in {part}. {detail}. Convert the model again.")


def _checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).view(np.uint8).data)

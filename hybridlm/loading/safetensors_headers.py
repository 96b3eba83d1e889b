"""The tensors that safetensors files hold, as their headers list them."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from hybridlm.loading.storage import check_shape, missing_tensor

FLOATS = ("BF16", "F16", "F32")
FP8 = "F8_E4M3"
_DTYPES = MappingProxyType(
    {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, FP8: np.uint8}
    | {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
)


class Stored(NamedTuple):
    shard: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    @property
    def numpy_dtype(self) -> np.dtype:
        """FP8 comes as bytes."""
        return np.dtype(_DTYPES[self.dtype])

    def read(self) -> np.ndarray:
        """Mapped by itself, so that its pages leave memory with the array."""
        mapped = np.memmap(self.shard, self.numpy_dtype, "r", self.offset, math.prod(self.shape))
        return np.asarray(mapped).reshape(self.shape)


class StoredTensors:
    def __init__(self, shards: Iterable[Path]) -> None:
        self._tensors = {tensor.name: tensor for shard in shards for tensor in _list_tensors(shard)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __getitem__(self, name: str) -> Stored:
        if name not in self:
            raise missing_tensor(name)
        return self._tensors[name]

    def first_of(self, names: Iterable[str]) -> str:
        """The first name that is stored. If none is, the first of all, for an error to name."""
        first, *others = names
        return next((name for name in (first, *others) if name in self), first)

    def checked(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Stored:
        """It must have one of `dtypes`, and if any are given, one of `shapes`."""
        tensor = self[name]
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"The tensor {name} is stored as {tensor.dtype}, but the model's config needs {' or '.join(dtypes)}."
            )
        if shapes and tensor.shape not in shapes:
            check_shape(name, tensor.shape, shapes[0])
        return tensor


def _list_tensors(shard: Path) -> list[Stored]:
    """The library checks the file. It cannot give FP8 to NumPy, so the offsets are read here."""
    try:
        with safe_open(shard, framework="numpy"), shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ValueError(f"Cannot read the weight file {shard}: {error}. Download it again.") from error
    header.pop("__metadata__", None)
    return [
        Stored(shard, name, tuple(entry["shape"]), entry["dtype"], start + entry["data_offsets"][0])
        for name, entry in header.items()
    ]

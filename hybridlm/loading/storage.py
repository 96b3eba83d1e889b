"""Stored arrays: how a reader hands one over, named ones through Orbax and back, and onto the disk for good."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from hybridlm.layers.rounding import widen
from hybridlm.loading.narrow_format import NarrowFormat
from pallas_kernels.narrow_matmul import NarrowMatrix

_MISMATCH_ADVICE = "Check that config.json and the weights belong to the same model, or download it again."


class NarrowReading(NamedTuple):
    format: NarrowFormat
    read: Callable[[], NarrowMatrix]
    order_key: str | None = None
    """The same for two matrices that take their inputs in the same order."""


class Reading(NamedTuple):
    """A parameter that has been found."""

    file: str
    read: Callable[[DTypeLike], np.ndarray]
    """Takes the dtype for a narrow tensor to become. Any other stays as it is stored."""
    narrow: NarrowReading | None = None
    mixed: bool = False
    """A stack whose matrices have no format in common, and which can therefore be read only wide."""


def narrow_reading(file: str, narrow: NarrowReading) -> Reading:
    return Reading(file, lambda dtype: widen(narrow.read(), dtype), narrow)


class NoDraftLayerError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        advice = "The method 'ngram' works with any model."
        return f"The speculative method 'mtp' needs a draft layer. {self.reason} {advice}"


def missing_tensor(name: str, place: str = "the model's files") -> ValueError:
    return ValueError(f"The tensor {name} is missing from {place}. {_MISMATCH_ADVICE}")


def check_shape(name: str, stored: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if stored != needed:
        raise ValueError(f"The tensor {name} has shape {stored}, but config.json needs {needed}. {_MISMATCH_ADVICE}")


def save_arrays(folder: Path, arrays: dict[str, np.ndarray], *, compress: bool = True) -> None:
    with _checkpointer(use_compression=compress) as checkpointer:
        checkpointer.save(folder.absolute(), arrays)


def restore_arrays(folder: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return jax.tree.map(np.asarray, checkpointer.restore(folder.absolute()))


def sync(*paths: Path) -> None:
    if os.name == "posix":
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _checkpointer(**options: Any) -> Any:
    import orbax.checkpoint  # takes seconds, and most programs need none

    return orbax.checkpoint.PyTreeCheckpointer(**options)

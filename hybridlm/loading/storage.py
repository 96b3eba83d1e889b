"""Named arrays to an Orbax checkpoint and back, and onto the disk for good."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np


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

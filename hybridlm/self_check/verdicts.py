"""Remembers which checks have passed, in the user's cache folder. A failure is never kept, so it is checked anew."""

import hashlib
import importlib.metadata
import json
import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path

import jax

import pallas_kernels
from hybridlm.self_check.shapes import Shapes

logger = logging.getLogger(__name__)

_SOURCE_FOLDERS = Path(pallas_kernels.__file__).parent, Path(__file__).parent
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
# JAX's plugin holds the compiler of kernels, and NVIDIA's wheels the assembler and the libraries.
_COMPILER_PACKAGES = ("jax", "nvidia")


def describe(device: jax.Device, backend: str, shapes: Shapes) -> str:
    """Everything that a verdict depends on, as JSON."""
    facts = {
        "card": device.device_kind,
        "backend": backend,
        "jax": jax.__version__,
        "platform": device.client.platform_version,
        "driver": _read(_DRIVER_FILE),
        "packages": _packages(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "source": _source_digest(),
        "shapes": repr(shapes),
    }
    return json.dumps(facts, indent=1) + "\n"


def has_passed(description: str) -> bool:
    """A verdict's file holds its whole description, so a damaged one does not count."""
    return _read(_path(description)) == description


def record_pass(description: str) -> None:
    path = _path(description)
    draft = path.with_name(f"{uuid.uuid4().hex}.partial")  # several engines may start at once
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(description, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        logger.warning("Every start will check the kernels, as the verdict cannot be saved: %s", error)
        with suppress(OSError):
            draft.unlink()


def _path(description: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybridlm" / "checked_kernels"
    return folder / f"{hashlib.sha256(description.encode()).hexdigest()}.json"


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def _packages() -> list[str]:
    names = ((each.metadata.get("Name") or "", each) for each in importlib.metadata.distributions())
    return sorted({f"{name} {each.version}" for name, each in names if name.lower().startswith(_COMPILER_PACKAGES)})


def _source_digest() -> str:
    """Of the kernels, their tile table and the check itself, which all may change while the version stays."""
    files = (path for folder in _SOURCE_FOLDERS for path in sorted(folder.rglob("*")))
    return hashlib.sha256(
        b"\0".join(path.read_bytes() for path in files if path.suffix in (".py", ".json"))
    ).hexdigest()

"""The device that JAX offers, what follows from it, and the two process-wide settings that the engine makes."""

import contextlib
import ctypes
import logging
import os
import platform
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from hybridlm.parallel.group import DeviceGroup
from hybridlm.runner.cuda_driver import card_memory
from pallas_kernels import Backend

logger = logging.getLogger(__name__)

PINNED_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DRIVER_BYTES = 1 << 30
"""Left to the driver, for what lies outside JAX's allocator: loaded programs, CUDA graphs, cuBLAS and NCCL."""
_BACKOFF = 0.9
"""An allocator that is refused its memory asks for this much of it, again and again until the driver agrees."""


class Device(NamedTuple):
    name: str
    is_gpu: bool
    """An NVIDIA one. Any other device is treated as a CPU is."""
    total_bytes: int
    free_bytes: int
    """What this process can still allocate."""

    def dtype(self, option: str) -> str:
        return option if option != "auto" else "bfloat16" if self.is_gpu else "float32"

    def backend(self, option: str) -> Backend:
        if option == "xla" or (option == "auto" and not self.is_gpu):
            return "xla"
        return "pallas" if self.is_gpu else "interpret"


def find_device(gpu_share: float | None = None, count: int = 1) -> Device:
    """What each of the first `count` devices offers at least.

    `gpu_share` of a card is asked for, with a little more for the allocator's gaps. None asks for nearly all.
    Either gives way to what other processes hold.
    """
    if jax.config.jax_enable_x64:
        raise ValueError("JAX's 64-bit mode (JAX_ENABLE_X64, jax_enable_x64) is not supported. Turn it off.")
    # This has no effect once JAX has started.
    if not (fraction := os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")):
        fraction = os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(_fraction_to_ask(gpu_share, count))
    device = jax.devices()[0]
    is_gpu = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    if device.platform == "cpu" and not jax.config.jax_platforms and shutil.which("nvidia-smi"):
        logger.warning("Running on the CPU, as JAX found no GPU. To use one, install hybridlm with its `cuda` extra.")
    if is_gpu:
        try:
            totals, frees = zip(*map(_total_and_free, jax.devices()[:count]), strict=True)
            return Device(device.device_kind, is_gpu, min(totals), min(frees))
        except OSError as error:
            logger.warning("Sizing as if no other process used the GPU, as its driver cannot be asked: %s", error)
    memories = [each.memory_stats() or {} for each in jax.devices()[:count]]
    if "bytes_limit" in memories[0]:
        limit = min(memory["bytes_limit"] for memory in memories)
        free = min(memory["bytes_limit"] - memory["bytes_in_use"] for memory in memories)
        return Device(device.device_kind, is_gpu, int(limit / float(fraction)), free)
    host = psutil.virtual_memory()
    return Device(device.device_kind, is_gpu, host.total // count, host.available // count)


def _fraction_to_ask(gpu_share: float | None, count: int) -> float:
    """JAX takes this fraction of a card's total memory, however much of that is free."""
    fraction = 0.95 if gpu_share is None else max(gpu_share, min(gpu_share + 0.03, 0.95))
    platforms = set((jax.config.jax_platforms or "cuda").split(","))
    # With JAX's own choice of cards, their ordinals are not known until it has started.
    if platforms & {"cuda", "gpu"} and jax.config.values.get("jax_cuda_visible_devices", "all") == "all":
        with contextlib.suppress(OSError):  # most machines have no driver. A GPU is asked again, with a warning
            for card in map(card_memory, range(count)):
                fraction = min(fraction, max((card.free - _DRIVER_BYTES) / card.total, 0.01))
    return fraction


def _total_and_free(device: Any) -> tuple[int, int]:
    """Of a GPU that JAX has started on. Its allocator's limit is a wish, of which it holds `pool_bytes` so far."""
    card, allocator = card_memory(device.local_hardware_id), device.memory_stats() or {}
    unclaimed = max(card.free - _DRIVER_BYTES, 0)
    if "bytes_limit" not in allocator:  # each array comes straight from the driver
        return card.total, unclaimed
    limit = allocator["bytes_limit"]
    held = allocator.get("pool_bytes", limit)
    if limit - held > card.free:
        limit = held + int(_BACKOFF * unclaimed)
    return card.total, limit - allocator["bytes_in_use"]


def pinned_limit() -> int:
    """The most host memory that JAX pins for each GPU. It reads these variables when it starts."""
    preallocates = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() in ("1", "true")
    gib = os.environ.get(PINNED_LIMIT_VARIABLE, "16" if preallocates else "64")
    if not gib.strip().isdecimal():
        raise ValueError(f"{PINNED_LIMIT_VARIABLE} must be a whole number of GiB, got {gib!r}.")
    return int(gib) << 30


def find_group(count: int) -> DeviceGroup:
    devices = jax.local_devices()
    if count > len(devices):
        hint = f" To simulate them, set JAX_NUM_CPU_DEVICES={count}." if devices[0].platform == "cpu" else ""
        raise ValueError(
            f"tensor_parallel_size={count} needs {count} devices, and JAX finds {len(devices)} "
            f"({devices[0].device_kind}).{hint}"
        )
    return DeviceGroup(devices[:count])


def enable_compilation_cache() -> None:
    """Keep compiled programs across processes, unless the user has set JAX's cache up already, or turned it off."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybridlm" / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("Every start will compile, as the cache folder cannot be made: %s", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX looks for the folder once, at its first compilation
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def release_freed_memory() -> None:
    """glibc holds on to what the compiler's threads have freed, which is some hundred MiB after a warm-up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

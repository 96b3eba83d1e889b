"""Compile a program for an NVIDIA GPU that is not there, and report what each of our kernels in it needs.

XLA can compile against a description of a device. That takes JAX's CUDA plugin and the ptxas and nvlink programs, but
no driver. XLA finds the two programs only if `PATH` is `search_path()`, and leaves no PTX for a cached program.

Two things still differ from a card. There XLA times its own products against cuBLAS's and takes the faster, where here
it always takes its own. And it gives a large sort to the CUB library, which cannot be set up without a device.
"""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies


class Target(NamedTuple):
    product: str
    major: int
    minor: int
    multiprocessors: int
    resident_threads: int
    shared_kib: int  # the most that one program may ask for
    memory_gb: int
    bandwidth_gb: int  # a second
    cache_mib: int
    clock_ghz: float
    float_units: int  # in a multiprocessor


TARGETS = {
    "h100": Target("NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 227, 80, 3352, 50, 1.98, 128),
    "a100": Target("NVIDIA A100-SXM4-80GB", 8, 0, 108, 2048, 163, 80, 2039, 40, 1.41, 64),
    "l40s": Target("NVIDIA L40S", 8, 9, 142, 1536, 99, 48, 864, 96, 2.52, 128),
}
CARDS = TARGETS | {"h200": TARGETS["h100"]._replace(product="NVIDIA H200", memory_gb=141, bandwidth_gb=4800)}
"""An H200 is an H100 with more memory, so kernels need no check of their own for it."""
_OUR_KERNEL = re.compile(
    r"\.entry\s+(gated_delta|ssd|grouped_matmul|narrow|paged_attention|convolution|attention|vision_attention|sampling)"
)
_CUDNN = 9, 12
"""The oldest release that JAX's CUDA 13 plugin takes."""


class Kernel(NamedTuple):
    name: str
    registers: int
    spill_bytes: int
    mma: int
    """Tensor-core instructions of one warp, as they stand in the PTX. A loop's count once."""
    wgmma: int
    """The same for Hopper's instructions of four warps."""


def compile_for(
    gpu_name: str, fn: Callable[..., Any], *args: Any, **jit_options: Any
) -> tuple[jax.stages.Compiled, list[Kernel]]:
    """Return `fn` compiled for a key of CARDS, and each of our kernels in the program.

    The leaves of `args` need only a shape and a dtype. XLA may add a suffix to a name to tell repeats apart.
    """
    with lowered_for(gpu_name, fn, *args, **jit_options) as lowered, tempfile.TemporaryDirectory() as folder:
        program = lowered.compile(compiler_options={"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        return program, [kernel for path in sorted(Path(folder).glob("*.ptx")) for kernel in _measure(path)]


@cache
def absent_gpus(gpu_name: str, count: int) -> Any:
    config = _target_config(CARDS[gpu_name])
    return topologies.get_topology_desc(gpu_name, "cuda", target_config=config, topology=f"1x1x{count}").devices


@contextlib.contextmanager
def lowered_for(gpu_name: str, fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Iterator[jax.stages.Lowered]:
    """`fn` lowered for a key of CARDS, which stays the default device inside the block.

    Arguments that are sharded over `absent_gpus` stay so. Others go to one of them.
    """
    sharding: Any = getattr(jax.tree.leaves(args)[0], "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(jax.sharding.Mesh(absent_gpus(gpu_name, 1), "device"), jax.P())
        args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    # Pallas lowers for the architecture of the current mesh or default device, not for that of the arguments.
    with jax.default_device(sharding.mesh.devices[0]), jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        yield jax.jit(fn, **jit_options).lower(*args)


def toolchain_fault() -> str | None:
    """What is missing and how to get it, or None."""
    missing = [tool for tool in ("ptxas", "nvlink") if not shutil.which(tool, path=search_path())]
    if not any(_installed_files(f"jax-cuda{major}-pjrt") for major in (12, 13)):
        missing.append("JAX's CUDA plugin")
    if not missing:
        return None
    return (
        f"Compiling for a GPU needs {' and '.join(missing)}. Install nvidia-cuda-nvcc, and "
        f"jax-cuda13-plugin and jax-cuda13-pjrt at version {jax.__version__}."
    )


def ptxas_version() -> str:
    return _ptxas("--version").partition(", V")[2].split()[0]


def search_path() -> str:
    from_wheel = [
        str(Path(file.locate()).parent) for file in _installed_files("nvidia-cuda-nvcc") if file.name == "ptxas"
    ]
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *from_wheel])


def _installed_files(distribution: str) -> list[importlib.metadata.PackagePath]:
    try:
        return importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return []


def _target_config(target: Target) -> str:
    """XLA's GpuTargetConfigProto as text. Clock, bandwidth and cache only steer XLA's choices for its own kernels.

    The runtime and the driver have ptxas's version. Below 12.3, which no version counts as, XLA keeps cuBLAS, cuDNN and
    other custom calls out of its CUDA graphs. CUB has no version on purpose: with one, a large sort asks for a device.
    """
    cuda_major, cuda_minor, _ = ptxas_version().split(".")
    cuda = f'"{cuda_major}.{cuda_minor}.0"'
    features = "ACCELERATED_FEATURES" if target.major >= 9 else "NONE"
    fields = {
        "cuda_compute_capability": f"{{major: {target.major} minor: {target.minor} feature_extension: {features}}}",
        "core_count": target.multiprocessors,
        "threads_per_core_limit": target.resident_threads,
        "shared_memory_per_block_optin": target.shared_kib * 1024,
        "shared_memory_per_core": (target.shared_kib + 1) * 1024,
        "device_memory_size": target.memory_gb * 10**9,
        "shared_memory_per_block": 48 * 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "fpus_per_core": target.float_units,
        "clock_rate_ghz": target.clock_ghz,
        "memory_bandwidth": target.bandwidth_gb * 10**9,
        "l2_cache_size": target.cache_mib * 2**20,
        "driver_version": cuda,
        "runtime_version": cuda,
        "compile_time_toolkit_version": cuda,
    }
    device = " ".join(f"{key}: {value}" for key, value in fields.items())
    # XLA takes the runtime's and cuDNN's versions from outside the device's description.
    return (
        f'platform_name: "CUDA" device_description_str: "{target.product}" gpu_device_info {{{device}}} '
        f"runtime_version {{major: {cuda_major} minor: {cuda_minor}}} "
        f"dnn_version_info {{major: {_CUDNN[0]} minor: {_CUDNN[1]}}}"
    )


def _ptxas(*arguments: str, folder: Path | None = None) -> str:
    environment = os.environ | {"PATH": search_path()}
    done = subprocess.run(
        ["ptxas", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=True
    )
    return done.stdout + done.stderr


def _measure(path: Path) -> Iterator[Kernel]:
    ptx = path.read_text()
    if not _OUR_KERNEL.search(ptx):
        return  # XLA's own are ten times as many, and assembling them again takes seconds
    bodies = {body.partition("(")[0].strip(): body for body in ptx.split(".entry")[1:]}
    architecture = re.findall(r"\.target\s+(sm_\w+)", ptx)[0]
    report = _ptxas("--verbose", "--gpu-name", architecture, path.name, folder=path.parent)
    for entry in report.split("Compiling entry function '")[1:]:
        name = entry.partition("'")[0]
        yield Kernel(
            name=name,
            registers=int(re.findall(r"Used (\d+) registers", entry)[0]),
            spill_bytes=int(re.findall(r"(\d+) bytes spill stores", entry)[0]),
            mma=len(re.findall(r"\bmma\.sync", bodies[name])),
            wgmma=bodies[name].count("wgmma.mma_async"),
        )

"""Compile a program for an NVIDIA GPU that is not there, and report what each of our kernels in it needs.

XLA can compile against a description of a device. That takes JAX's CUDA plugin and the ptxas and nvlink programs, but
no driver. A test calls `run_in_subprocess(job, ...)`, and the job calls `compile_for`.
"""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

ROOT = Path(__file__).resolve().parents[2]


class Target(NamedTuple):
    product: str
    major: int
    minor: int
    multiprocessors: int
    resident_threads: int
    shared_kib: int  # the most that one program may ask for
    memory_gb: int


TARGETS = {
    "h100": Target("NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 227, 80),
    "a100": Target("NVIDIA A100-SXM4-80GB", 8, 0, 108, 2048, 163, 80),
    "l40s": Target("NVIDIA L40S", 8, 9, 142, 1536, 99, 48),
}
CARDS = TARGETS | {"h200": TARGETS["h100"]._replace(product="NVIDIA H200", memory_gb=141)}
"""An H200 is an H100 with more memory, so kernels need no check of their own for it."""
MAX_SPILL_BYTES = {"h100": 0, "h200": 0, "a100": 0, "l40s": 0}
OUR_KERNEL = re.compile(r"\.entry\s+(gated_delta|ssd|grouped_matmul|paged_attention)")


class KernelUsage(NamedTuple):
    name: str
    registers: int
    spill_bytes: int


def compile_for(gpu_name, fn, *args, **jit_options):
    """Return `fn` compiled for a key of CARDS, and a `KernelUsage` for each of our kernels in the program.

    The leaves of `args` need only a shape and a dtype. XLA may add a suffix to a name to tell repeats apart.
    """
    with lowered_for(gpu_name, fn, *args, **jit_options) as lowered, tempfile.TemporaryDirectory() as folder:
        program = lowered.compile(compiler_options={"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        return program, [usage for path in sorted(Path(folder).glob("*.ptx")) for usage in _measure(path)]


@cache
def absent_gpus(gpu_name, count):
    config = _target_config(CARDS[gpu_name])
    return topologies.get_topology_desc(gpu_name, "cuda", target_config=config, topology=f"1x1x{count}").devices


@contextlib.contextmanager
def lowered_for(gpu_name, fn, *args, **jit_options):
    """`fn` lowered for a key of CARDS, which stays the default device inside the block.

    Arguments that are sharded over `absent_gpus` stay so. Others go to one of them.
    """
    sharding = getattr(jax.tree.leaves(args)[0], "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(jax.sharding.Mesh(absent_gpus(gpu_name, 1), "device"), jax.P())
        args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    # Pallas lowers for the architecture of the current mesh or default device, not for that of the arguments.
    with jax.default_device(sharding.mesh.devices[0]), jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        yield jax.jit(fn, **jit_options).lower(*args)


def run_in_subprocess(job, *args, timeout=900):
    """Return `job(*args)` as computed by a fresh interpreter. `job` is a module's top-level function.

    Arguments and result travel as JSON, so tuples come back as lists. The separate process keeps an abort inside LLVM
    from ending the test run, and never touches a real GPU. Skips the test if the tools are missing, except in CI.
    """
    require_toolchain()
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a cached program leaves no PTX to read
        "XLA_FLAGS": "",  # registers depend on the optimization level
        "PATH": _search_path(),
    }
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", __name__, job.__module__, job.__name__, json.dumps(args), str(result)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            raise RuntimeError(f"{job.__name__}{args} ended with status {done.returncode}:\n{done.stderr[-6000:]}")
        return json.loads(result.read_text())


def require_toolchain():
    missing = [tool for tool in ("ptxas", "nvlink") if not shutil.which(tool, path=_search_path())]
    if not any(_installed_files(f"jax-cuda{major}-pjrt") for major in (12, 13)):
        missing.append("JAX's CUDA plugin")
    if missing:
        reason = (
            f"Compiling for a GPU needs {' and '.join(missing)}. Install nvidia-cuda-nvcc, and "
            f"jax-cuda13-plugin and jax-cuda13-pjrt at version {jax.__version__}."
        )
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _installed_files(distribution):
    try:
        return importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return []


def _search_path():
    from_wheel = [
        str(Path(file.locate()).parent) for file in _installed_files("nvidia-cuda-nvcc") if file.name == "ptxas"
    ]
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *from_wheel])


def _target_config(target):
    """XLA's GpuTargetConfigProto as text. Clock, bandwidth and cache only steer XLA's choices for its own kernels."""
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
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": 2 * 10**12,
        "l2_cache_size": 40 * 2**20,
    }
    device = " ".join(f"{key}: {value}" for key, value in fields.items())
    return f'platform_name: "CUDA" device_description_str: "{target.product}" gpu_device_info {{{device}}}'


def _measure(path):
    ptx = path.read_text()
    if not OUR_KERNEL.search(ptx):
        return  # XLA's own are ten times as many, and assembling them again takes seconds
    architecture = re.search(r"\.target\s+(sm_\w+)", ptx)[1]
    command = [shutil.which("ptxas", path=_search_path()), "--verbose", "--gpu-name", architecture, path.name]
    report = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=True).stderr
    for entry in report.split("Compiling entry function '")[1:]:
        yield KernelUsage(
            name=entry.partition("'")[0],
            registers=int(re.search(r"Used (\d+) registers", entry)[1]),
            spill_bytes=int(re.search(r"(\d+) bytes spill stores", entry)[1]),
        )


if __name__ == "__main__":
    module, function, arguments, destination = sys.argv[1:]
    value = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(destination).write_text(json.dumps(value))

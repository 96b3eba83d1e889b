"""Compile the grouped product. `python -m tests.gpu_compile.grouped_matmul_jobs` prints docs/kernels.md's table."""

import contextlib
import io
import re
from collections import defaultdict
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import grouped_matmul
from pallas_kernels.grouped_matmul.pallas_matmul import choose_tiling
from tests.gpu_compile.harness import TARGETS, compile_for, lowered_for, run_in_subprocess

# Experts, experts per token, hidden size and expert width.
MODELS = {
    "Qwen3.5-35B-A3B": (256, 8, 2048, 512),
    "Qwen3-Next": (512, 10, 2048, 512),
    "Granite 4.0-H tiny": (64, 6, 1536, 512),
    "Nemotron 3 Nano": (128, 6, 2688, 1856),
    "Nemotron 3 Nano on four devices": (128, 6, 2688, 464),
}


def operands(rows, groups, outputs, inputs, dtype):
    shapes = [((rows, inputs), dtype), ((groups, outputs, inputs), dtype), ((groups,), "int32")]
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def compile_cases(cases):
    """For each (gpu, backend, rows, groups, outputs, inputs, dtype): our kernels' usage, and temporaries in bytes."""
    reports = []
    for gpu, backend, *shape in cases:
        program, kernels = compile_for(gpu, partial(grouped_matmul.matmul, backend=backend), *operands(*shape))
        reports.append({"kernels": kernels, "temporary": program.memory_analysis().temp_size_in_bytes})
    return reports


def inspect_lowering(shape, strides):
    """The integer types in which each of `strides` appears, and whether a product may round to TF32."""
    with (
        mock.patch.object(pl, "pallas_call", partial(pl.pallas_call, debug=True)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        lowered_for("h100", partial(grouped_matmul.matmul, backend="pallas"), *operands(*shape)),
    ):
        text = printed.getvalue()
    types = [sorted(set(re.findall(rf"arith\.constant {stride} : (i\d+)", text))) for stride in strides]
    return {"stride_types": types, "tf32": "tf32" in text}


def print_table():
    from tests.gpu_compile.grouped_matmul_jobs import compile_cases  # by a name that the subprocess can import

    shapes = defaultdict(list)
    for dtype in ("bfloat16", "float32"):
        for tokens in (1, 64, 512, 1024, 8192):
            for groups, active, hidden, width in MODELS.values():
                for sizes in ((tokens * active, groups, width, hidden), (tokens * active, groups, hidden, width)):
                    shapes[dtype, choose_tiling(*sizes, jnp.dtype(dtype)).rows].append((*sizes, dtype))
    print(f"| dtype | Row tile | {' | '.join(TARGETS).upper()} |\n{'|---' * (2 + len(TARGETS))}|")
    for (dtype, tile), group in sorted(shapes.items()):
        cells = []
        for gpu in TARGETS:
            reports = run_in_subprocess(compile_cases, [(gpu, "pallas", *shape) for shape in group])
            _, registers, spills = zip(*(report["kernels"][0] for report in reports), strict=True)
            cells.append(f"{max(registers)} / {max(spills)}")
        print(f"| {dtype} | {tile} | {' | '.join(cells)} |")


if __name__ == "__main__":
    print_table()

"""Compile vision attention, alone and in a block of the tower."""

import math
import re
from functools import partial

import jax

from hybridlm.runner.definition import ProgramId
from hybridlm.runner.tower_programs import TowerPrograms
from pallas_kernels import vision_attention
from tests.engine.support import released_shapes
from tests.gpu_compile.harness import compile_for


def compile_cases(cases):
    """For each (gpu, head size, dtype) at the largest image: our kernels' usage, and temporaries in bytes."""
    reports = []
    for gpu, size, dtype in cases:
        operand, length = jax.ShapeDtypeStruct((16, 65_536, size), dtype), jax.ShapeDtypeStruct((), "int32")
        program, kernels = compile_for(gpu, partial(vision_attention.attend, backend="pallas"), *[operand] * 3, length)
        reports.append({"kernels": kernels, "temporary": program.memory_analysis().temp_size_in_bytes})
    return reports


def compile_block(gpu, name, tokens, backend):
    tower = TowerPrograms(released_shapes(name, "bfloat16")[1], tokens, on_gpu=True, backend=backend)
    block = tower.define(ProgramId("tower_block", tokens), jax.ShapeDtypeStruct((1, 1), "bfloat16"))
    program, kernels = compile_for(gpu, block.function, *block.arguments, donate_argnums=block.donated)
    text = program.as_text()
    return {
        "kernels": [kernel.name for kernel in kernels],
        "loops": text.count(" while("),
        "largest array": max(math.prod(map(int, shape.split(","))) for shape in re.findall(r"\w\[([\d,]+)\]", text)),
        "temporary": program.memory_analysis().temp_size_in_bytes,
        "workspace": tower.workspace_bytes,
    }

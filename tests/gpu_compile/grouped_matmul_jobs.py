"""Compile the grouped product."""

import contextlib
import io
import re
from functools import partial
from unittest import mock

import jax
from jax.experimental import pallas as pl

from pallas_kernels import grouped_matmul
from tests.gpu_compile.harness import compile_for, lowered_for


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

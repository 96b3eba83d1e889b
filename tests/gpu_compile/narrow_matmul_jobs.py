"""Compile the narrow products."""

import contextlib
import io
import math
import re
from functools import partial
from unittest import mock

import jax
from jax.experimental import pallas as pl

from benchmarks.compiled import absent_gpu
from pallas_kernels import narrow_matmul
from tests.gpu_compile.harness import lowered_for
from tests.kernels.test_narrow_matmul import ALL_FORMS


def product(form, rows, shape, dtype):
    """The function and its operands, for a matrix or a stack."""
    operands = [jax.ShapeDtypeStruct((rows, shape[-1]), dtype), ALL_FORMS[form](tuple(shape))]
    if len(shape) == 2:
        return partial(narrow_matmul.matmul, backend="pallas"), *operands
    return partial(narrow_matmul.grouped_matmul, backend="pallas"), *operands, jax.ShapeDtypeStruct(shape[:1], "int32")


def compile_cases(cases):
    """For each (gpu, form, rows, shape, dtype): our kernels, and temporaries in bytes."""
    reports = []
    for gpu, *case in cases:
        program, kernels = absent_gpu.compile_for(gpu, *product(*case))
        reports.append({"kernels": kernels, "temporary": program.memory_analysis().temp_size_in_bytes})
    return reports


def inspect_offsets(cases):
    """For each (form, shape): the largest offset into the codes, the bits that hold it, and temporaries in bytes."""
    reports = []
    for form, shape in cases:
        function, x, matrix, *sizes = product(form, 8, shape, "float32")
        with (
            mock.patch.object(pl, "pallas_call", partial(pl.pallas_call, debug=True)),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            lowered_for("h100", function, x, matrix, *sizes) as lowered,
        ):
            temporary = lowered.compile().memory_analysis().temp_size_in_bytes
        text = printed.getvalue()
        # No other array of these forms has integers of 8 or 16 bits.
        ((element_bits, offset_bits),) = set(re.findall(r"tt\.addptr.*!tt\.ptr<i(8|16)>>, tensor<[\dx]+i(\d+)>", text))
        largest = math.prod(matrix.codes.shape) * 8 // int(element_bits) - 1
        reports.append({"largest": largest, "bits": int(offset_bits), "temporary": temporary, "tf32": "tf32" in text})
    return reports

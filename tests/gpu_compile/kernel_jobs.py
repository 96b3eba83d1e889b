"""Compile each operation alone."""

import contextlib
import io
import math
import re
import warnings
from functools import partial
from unittest import mock

from jax.experimental import pallas as pl

from tests.gpu_compile.harness import compile_for, lowered_for
from tests.kernels.shapes import Shape, operations

RECURRENT = ("scan", "delta_decode")


def compile_operations(gpu, dtype, shapes):
    """For each shape: registers and spill bytes by kernel, and memory in bytes by operation."""
    reports = []
    for shape in shapes:
        report = {"kernels": {}, "memory": {}}
        for name, (function, args, pool) in _own_operations(Shape(*shape), dtype).items():
            donated = [pool] if name in RECURRENT else []
            program, kernels = compile_for(gpu, partial(function, backend="pallas"), *args, donate_argnums=donated)
            analysis = program.memory_analysis()
            report["kernels"] |= {k.name: (k.registers, k.spill_bytes) for k in kernels}
            report["memory"][name] = {
                "donated": sum(4 * math.prod(args[index].shape) for index in donated),
                "aliased": analysis.alias_size_in_bytes,
                "temporary": analysis.temp_size_in_bytes,
            }
        reports.append(report)
    return reports


def inspect_lowering(shape):
    """For each operation: the integer types of its pool's outermost stride, its barriers, and warnings given."""
    found = {}
    for name, (function, args, pool) in _own_operations(Shape(*shape), "bfloat16").items():
        with (
            mock.patch.object(pl, "pallas_call", partial(pl.pallas_call, debug=True)),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True) as caught,
        ):
            # At the back of the list, so that it shows whatever the package's own filter lets through.
            warnings.filters[:] = [entry for entry in warnings.filters if entry[1] is not None]
            warnings.simplefilter("always", append=True)
            with lowered_for("a100", partial(function, backend="pallas"), *args):
                pass
        stride = math.prod(args[pool].shape[1:])
        found[name] = {
            "stride_types": sorted(set(re.findall(rf"arith\.constant {stride} : (i\d+)", printed.getvalue()))),
            "barriers": printed.getvalue().count("gpu.barrier"),
            "warnings": [str(warning.message) for warning in caught],
        }
    return found


def _own_operations(shape, dtype):
    """Attention is the same beside either rule, so it is compiled beside only one."""
    found = operations(shape, dtype)
    return {name: found[name] for name in RECURRENT} if shape.rule == "ssd" else found

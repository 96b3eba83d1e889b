"""Compile ReplaySSM decode."""

from tests.gpu_compile.harness import compile_for
from tests.kernels.replay_programs import memory_report, programs
from tests.kernels.shapes import Shape


def compile_replay(gpu, backend, names, cases):
    """For each (shape, dtype, ring length): registers and spill bytes by kernel, and memory by program."""
    reports = []
    for shape, dtype, length in cases:
        report = {"kernels": {}, "memory": {}}
        available = programs(Shape(*shape), dtype, length, backend)
        for name in names:
            function, args = available[name]
            program, kernels = compile_for(gpu, function, *args, donate_argnums=(0, 1))
            report["kernels"] |= {k.name: (k.registers, k.spill_bytes) for k in kernels}
            report["memory"][name] = memory_report(program, args)
        reports.append(report)
    return reports

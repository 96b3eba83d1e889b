"""Compile ReplaySSM decode. `python -m tests.gpu_compile.replay_jobs [ssd]` prints a table in docs/kernels.md."""

import sys
from collections import defaultdict

from tests.gpu_compile.harness import TARGETS, compile_for, run_in_subprocess
from tests.kernels.replay_programs import memory_report, programs
from tests.kernels.shapes import MODELS, SSD_MODELS, Shape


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


def print_table(models):
    from tests.gpu_compile.replay_jobs import compile_replay  # by a name that the subprocess can import

    rows = defaultdict(list)
    for length in (16, 64):
        cases = [(shape, dtype, length) for shape in models.values() for dtype in ("bfloat16", "float32")]
        for gpu in TARGETS:
            reports = run_in_subprocess(compile_replay, gpu, "pallas", ["decode", "flush"], cases)
            for kernel in reports[0]["kernels"]:
                registers, spills = zip(*(report["kernels"][kernel] for report in reports), strict=True)
                rows[f"`{kernel}` | {length}"].append(f"{max(registers)} / {max(spills)}")
    print(f"| Kernel | Ring length | {' | '.join(TARGETS).upper()} |\n{'|---' * (2 + len(TARGETS))}|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    print_table(SSD_MODELS if sys.argv[1:] == ["ssd"] else MODELS)

"""Compiles the programs that do several small jobs in one, so that fewer come before the first answer."""

from benchmarks.compiled.steps import compile_program
from hybridlm.runner.definition import ADMIT, ALLOCATE
from hybridlm.runner.mover import EXCHANGE
from tests.gpu_compile.harness import compile_for
from tests.gpu_compile.step_jobs import _Engine


def compile_merged(gpu, name):
    """The bytes that each program takes beside those of its arguments."""
    programs, added = _Engine(gpu, name, replay=True, all_layers=False).programs, {}
    compiled = {program: compile_program(gpu, programs, program)[0] for program in (ADMIT, EXCHANGE)}
    # It has no argument, and `compile_for` finds the devices by the first.
    compiled[ALLOCATE], _ = compile_for(gpu, lambda _: programs.define(ALLOCATE)[0](), programs.define(ADMIT)[1][0])
    for program, executable in compiled.items():
        memory = executable.memory_analysis()
        added[program.kind] = memory.temp_size_in_bytes, memory.output_size_in_bytes - memory.alias_size_in_bytes
    return added

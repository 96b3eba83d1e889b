"""Compile the program of the start-up check."""

import time

from hybridlm.loading.narrowing import narrow_while_loading
from hybridlm.self_check.cases import all_cases
from hybridlm.self_check.check import COMPILER_OPTIONS, both_backends
from hybridlm.self_check.shapes import Shapes
from tests.engine.support import released_shapes
from tests.gpu_compile.harness import lowered_for


def compile_check(gpu, name, dtype, devices, ring_length, number):
    """The kernels that its cases name but that the program lacks, its memory in bytes, and the CPU seconds spent."""
    model, vision = released_shapes(name, dtype)
    if number:
        narrow_while_loading(model, number, devices, "pallas")
    began = time.process_time()
    sizes = {"ring_length": ring_length, "max_drafts": ring_length // 4}
    cases = all_cases(Shapes.of(model, vision and vision.tower, devices=devices, max_logprobs=20, **sizes))
    inputs = [case.inputs for case in cases]
    with lowered_for(gpu, both_backends(cases, "pallas"), inputs, compiler_options=dict(COMPILER_OPTIONS)) as lowered:
        program = lowered.compile()
    text, memory = program.as_text(), program.memory_analysis()
    return {
        "missing": [kernel for case in cases for kernel in case.kernels if f"/{kernel}/" not in text],
        "bytes": memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes,
        "seconds": time.process_time() - began,
    }

"""Compile the engine's sampler and scorer, with the model's head. Bytes are one GPU's."""

from dataclasses import replace

from benchmarks.compiled import hlo
from benchmarks.compiled.absent_gpu import CARDS, absent_gpus
from benchmarks.compiled.launches import find_launches
from benchmarks.compiled.steps import compile_program
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from hybridlm.parallel.group import DeviceGroup
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.device import Device
from hybridlm.runner.programs import Programs
from hybridlm.runner.sizing import fit_limits, workspace_bytes
from tests.engine.support import released_shapes


def compile_sampler(gpu, name, devices, rows):
    """The scorer gets twice the rows, as its largest size does."""
    model, _ = released_shapes(name, "bfloat16")
    model = Decoder(replace(model.config, layers=tuple(dict.fromkeys(model.config.layers))), model.dtype)
    options = Options(model=name, tensor_parallel_size=devices, max_num_seqs=rows, max_model_len=2048)
    memory_bytes = CARDS[gpu].memory_gb * 10**9
    limits = fit_limits(options, model, Device(gpu, True, memory_bytes, memory_bytes), None)
    programs = Programs(model, DeviceGroup(absent_gpus(gpu, devices)), limits, "pallas", 20)
    reports = {}
    for program in (ProgramId("sample", rows), ProgramId("score", 2 * rows)):
        compiled, kernels = compile_program(gpu, programs, program)
        text, memory = compiled.as_text(), compiled.memory_analysis()
        steps = [step for computation in hlo.parse(text).computations.values() for step in computation.values()]
        launches = find_launches(text, ())
        reports[program.kind] = {
            "operations": sorted({step.attribute("custom_call_target") or step.opcode for step in steps}),
            "kernels": kernels,
            "passes": sum(launch.moved_bytes for launch in launches) / (4 * program.size * model.config.vocab_size),
            "temporary": memory.temp_size_in_bytes,
            "workspace": workspace_bytes(model.config, 0, rows, devices),
        }
    return reports

"""Compiles the engine's own programs, with the limits that it would choose on the given GPU."""

import re

import jax

from hybridlm.models.weights import size_in_bytes
from hybridlm.options import Options
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.device import Device
from hybridlm.runner.programs import Programs
from hybridlm.runner.sizing import fit_limits, workspace_bytes
from hybridlm.runner.tower_programs import TowerPrograms
from tests.engine.support import released_shapes
from tests.gpu_compile.harness import TARGETS, compile_for

_TRANSFERS = (ProgramId("settle", 1), ProgramId("write_slot", 1), ProgramId("write_pages", 256))


def _engine_programs(gpu, size, replay=False):
    """With the vision tower, as the released checkpoints have it."""
    model, vision = released_shapes(size, "bfloat16")
    memory_bytes = TARGETS[gpu].memory_gb * 10**9
    options = Options(model=size, enable_linear_replayssm=replay)
    limits = fit_limits(options, model, Device(gpu, True, memory_bytes, memory_bytes), vision)
    return (
        model,
        limits,
        Programs(model, limits, "pallas", 20, TowerPrograms(vision, limits.max_model_len, on_gpu=True)),
    )


def compile_tower(gpu, size):
    """For the largest image. What a stage holds is its arguments, weights and pool aside, and all that it adds."""
    _, _, programs = _engine_programs(gpu, size)
    stages = {}
    for kind in ("embed_patches", "tower_block", "merge_patches"):
        function, arguments, donated = programs.define(ProgramId(kind, programs.tower.buckets[-1]))
        analysis = compile_for(gpu, function, *arguments, donate_argnums=donated)[0].memory_analysis()
        added = analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
        stages[kind] = {
            "held": added + size_in_bytes(arguments[kind == "merge_patches" : -2]),
            "donated": size_in_bytes(arguments[0]) if donated else 0,
            "aliased": analysis.alias_size_in_bytes,
            "temporary": analysis.temp_size_in_bytes,
        }
    return {"stages": stages, "workspace": programs.tower.workspace_bytes, "buckets": programs.tower.buckets}


def compile_steps(gpu, size, replay):
    model, limits, programs = _engine_programs(gpu, size, replay)
    rows, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
    pools = jax.eval_shape(programs.empty_memory).pools
    return {
        "prefill": _compile(gpu, programs, ProgramId("prefill", tokens)),
        "decode": _compile(gpu, programs, ProgramId("decode", rows)),
        "sample": _compile(gpu, programs, ProgramId("sample", rows)),
        "transfers": [_compile(gpu, programs, program) for program in _TRANSFERS if replay],
        "workspace": workspace_bytes(model.config, tokens, rows),
        "smallest_state_or_page_pool": min(size_in_bytes(pool[0]) for pool in pools),
    }


def _compile(gpu, programs, program_id):
    function, arguments, donated = programs.define(program_id)
    program, kernels = compile_for(gpu, function, *arguments, donate_argnums=donated)
    analysis = program.memory_analysis()
    shapes = "|".join({",".join(map(str, pool.shape)) for pool in jax.tree.leaves(arguments[0])})
    return {
        "kernels": sorted(set(kernels)),
        "donated": size_in_bytes(arguments[0]),
        "aliased": analysis.alias_size_in_bytes,
        "temporary": analysis.temp_size_in_bytes,
        "pool_copies": re.findall(rf"\w+\[(?:{shapes})\]\S* (?:copy|convert|transpose)\(", program.as_text()),
    }

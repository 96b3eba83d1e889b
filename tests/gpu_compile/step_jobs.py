"""Compiles the engine's own programs, with the limits that it would choose on the given GPU."""

import re

import jax

from hybridlm.models import qwen3_5
from hybridlm.models.decoder import Decoder
from hybridlm.models.weights import size_in_bytes
from hybridlm.options import Options
from hybridlm.runner.device import Device
from hybridlm.runner.programs import ProgramId, Programs
from hybridlm.runner.sizing import fit_limits, workspace_bytes
from tests.checkpoints import released_config
from tests.gpu_compile.harness import TARGETS, compile_for

_TRANSFERS = (ProgramId("settle", 1), ProgramId("write_slot", 1), ProgramId("write_pages", 256))


def compile_steps(gpu, size, replay):
    model = Decoder(qwen3_5.decoder_config(released_config(size)), "bfloat16")
    memory_bytes = TARGETS[gpu].memory_gb * 10**9
    limits = fit_limits(
        Options(model=size, enable_linear_replayssm=replay), model, Device(gpu, True, memory_bytes, memory_bytes)
    )
    programs = Programs(model, limits, "pallas", max_logprobs=20)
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
        "kernels": sorted({kernel for kernel in kernels if kernel.is_ours}),
        "donated": size_in_bytes(arguments[0]),
        "aliased": analysis.alias_size_in_bytes,
        "temporary": analysis.temp_size_in_bytes,
        "pool_copies": re.findall(rf"\w+\[(?:{shapes})\]\S* (?:copy|convert|transpose)\(", program.as_text()),
    }

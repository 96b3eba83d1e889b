"""Compile the kernels that write and read FP8 pages, alone and in the engine's steps."""

import contextlib
import io
import math
import re
from functools import partial
from unittest import mock

import jax
from jax.experimental import pallas as pl

from hybridlm.layers.attention import AttentionConfig
from hybridlm.runner.definition import ProgramId
from pallas_kernels import attention_inputs
from tests.gpu_compile.harness import compile_for
from tests.gpu_compile.step_jobs import _Engine
from tests.kernels.shapes import TOKENS, Shape, operations


def compile_operations(gpu, dtype, heads, key_heads, size, pool_bytes):
    """By operation: spill bytes, memory, and how the lowered kernel addresses a pool."""
    array, shape = jax.ShapeDtypeStruct, Shape(1, 1, 32, 32, heads, key_heads, size)
    pool = array((pool_bytes // (key_heads * size), key_heads, size), "uint8")
    found = operations(shape, dtype)
    jobs = {
        name: (found[name][0], (found[name][1][0], pool, pool, *found[name][1][3:]), ())
        for name in ("prefill", "attention_decode", "attention_shared")
    }
    q, k = (array((TOKENS, count, size), dtype) for count in (heads, key_heads))
    extras = array((size,), "float32"), array((TOKENS, size // 8), "float32")
    jobs["inputs"] = _prepare, (q, k, k, pool, pool, array((TOKENS,), "int32"), *extras), (3, 4)

    reports = {}
    for name, (function, args, donated) in jobs.items():
        with (
            mock.patch.object(pl, "pallas_call", partial(pl.pallas_call, debug=True)),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            program, kernels = compile_for(gpu, partial(function, backend="pallas"), *args, donate_argnums=donated)
        analysis = program.memory_analysis()
        reports[name] = {
            "spills": {kernel.name: kernel.spill_bytes for kernel in kernels},
            "aliased": analysis.alias_size_in_bytes / math.prod(pool.shape),
            "temporary": analysis.temp_size_in_bytes,
            "addresses": sorted(
                set(re.findall(r"tt\.addptr .*!tt\.ptr<(i8|i16)>>, tensor<[\dx]+(i\d+)>", printed.getvalue()))
            ),
        }
    return reports


def compile_steps(gpu, name, devices, method, pool_bytes, programs):
    """Each (kind, size), with one layer of each kind and one more. `pool_bytes` is one device's keys of one layer."""
    config = _Engine(gpu, name, devices, all_layers=False).model.config
    attention = next(mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig))
    pages = pool_bytes // (max(attention.kv_heads // devices, 1) * attention.head_size)
    sizes = {"kv_cache_tokens": pages, "max_num_seqs": 32, "num_snapshot_slots": 4}
    engine = _Engine(gpu, name, devices, all_layers=False, method=method, kv_cache_dtype="fp8", **sizes)
    return [engine.compile_any(ProgramId(*program)) for program in programs]


def _prepare(q, k, v, keys, values, pages, weight, angles, *, backend):
    operands = q, k, v, keys, values, pages
    return attention_inputs.prepare(*operands, norm_weights=(weight, weight), angles=angles, backend=backend)

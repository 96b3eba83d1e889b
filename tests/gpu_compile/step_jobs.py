"""Compiles the engine's own programs, with the limits that it would choose on the given GPUs. Bytes are one GPU's."""

import re
from dataclasses import replace

import jax

from benchmarks.compiled.absent_gpu import CARDS, absent_gpus
from benchmarks.compiled.launches import control_flow, find_launches
from benchmarks.compiled.steps import compile_program, layer_costs, step_launches
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.engines import Engines
from hybridlm.loading.weights import size_in_bytes, weight_bytes_per_device
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.models.families.qwen_draft import layer_config
from hybridlm.options import Options
from hybridlm.parallel.group import DeviceGroup
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.device import Device
from hybridlm.runner.programs import Programs, pool_sizes
from hybridlm.runner.sizing import _run_bytes, fit_limits, pool_bytes, workspace_bytes
from hybridlm.runner.tower_programs import TowerPrograms
from tests.engine.support import released_shapes

_TRANSFERS = (ProgramId("settle", 1), ProgramId("write_slot", 1), ProgramId("write_pages", 256))


class _Engine:
    """With the vision tower, where the release has one. The limits are always those of the whole model."""

    def __init__(self, gpu, name, devices=1, replay=False, all_layers=True, method=None, **others):
        self.gpu, self.memory_bytes = gpu, CARDS[gpu].memory_gb * 10**9
        self.model, self.vision = model, vision = _shapes(name)
        options = Options(model=name, enable_linear_replayssm=replay, tensor_parallel_size=devices, **others)
        options = replace(options, speculative_config=method and {"method": method})
        draft = DraftLayer(model.config, layer_config(model.config), model.dtype) if method == "mtp" else None
        device = Device(gpu, True, self.memory_bytes, self.memory_bytes)
        self.limits = fit_limits(options, model, device, vision, draft)
        if not all_layers:
            kinds = tuple(dict.fromkeys(model.config.layers))
            model = Decoder(replace(model.config, layers=(*kinds, kinds[0])), model.dtype)
        self.layers = model.config.layers
        tower = vision and TowerPrograms(vision, self.limits.max_model_len, on_gpu=True)
        group = DeviceGroup(absent_gpus(gpu, devices))
        self.programs = Programs(model, group, self.limits, "pallas", 20, tower, draft)

    def compile(self, program_id, cublas=False):
        _, arguments, donated = self.programs.define(program_id)
        program, kernels = compile_program(self.gpu, self.programs, program_id, cublas=cublas)
        is_step = program_id.kind in ("prefill", "decode")
        analysis, text = program.memory_analysis(), program.as_text()
        loops = control_flow(text)
        launches = step_launches(program, self.programs, program_id) if is_step and not loops else []
        pools = jax.tree.map(_part, arguments[0])
        # An expert layer must read its weights where they lie, too.
        stacks = [weight for weight in map(_part, jax.tree.leaves(arguments[1])) if weight.ndim == 3]
        large = jax.tree.leaves(pools[:2] if is_step else pools) + [weight for weight in stacks if weight.size > 2**24]
        shapes = "|".join({",".join(map(str, array.shape)) for array in large})
        return {
            "kernels": sorted(set(kernels)),
            "donated": size_in_bytes(pools) if donated else 0,
            "aliased": analysis.alias_size_in_bytes,
            "temporary": analysis.temp_size_in_bytes,
            "added": analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
            "arguments": [size_in_bytes(jax.tree.map(_part, argument)) for argument in arguments],
            "copies": re.findall(rf"\w+\[(?:{shapes})\]\S* (?:copy|convert|transpose)\(", text)
            + [launch for launch in launches if launch.copies],
            "control flow": loops,
            "layers": layer_costs(launches),
            "recomputed": ".remat" in text,
            "collectives": _collectives(text),
        }

    def compile_any(self, program_id, cublas=False):
        """For a program of any kind. No pool, table of the sampler or matrix among its arguments may be copied."""
        _, arguments, donated = self.programs.define(program_id)
        program, kernels = compile_program(self.gpu, self.programs, program_id, cublas=cublas)
        analysis, text = program.memory_analysis(), program.as_text()
        memory, weights, *_ = self.programs.define(ProgramId("decode", 1))[1]
        stored = {_part(array).shape for array in jax.tree.leaves(memory[:2])}
        if program_id.kind != "sample_runs":  # there each token gets a row of its own, which the workspace counts
            stored.add((self.limits.max_num_seqs, self.model.config.vocab_size))
        stored |= {shape for weight in weights if len(shape := _part(weight).shape) > 1 and min(shape[-2:]) > 1}
        loops = control_flow(text)
        launches = [] if loops else find_launches(text, stored)
        return {
            "kernels": sorted(set(kernels)),
            "donated": size_in_bytes([jax.tree.map(_part, arguments[index]) for index in donated]),
            "aliased": analysis.alias_size_in_bytes,
            "added": analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
            "copies": [launch for launch in launches if launch.copies],
            "control flow": loops,
            "launches": len(launches),
            "layers": layer_costs(launches),
            "collectives": _collectives(text),
        }


def _collectives(text):
    return len(re.findall(r" (?:all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\(", text))


def _shapes(name):
    """The 4B is the model of `make gpu-check`, without its tower."""
    return (Engines(Bench(), name, None).shapes, None) if name == "4B" else released_shapes(name, "bfloat16")


def _part(array):
    return jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)


def compile_tower(gpu, name):
    """For the largest image. What a stage holds is its arguments, weights and pool aside, and all that it adds."""
    engine = _Engine(gpu, name)
    tower, stages = engine.programs.tower, {}
    for kind in ("embed_patches", "tower_block", "merge_patches"):
        stage = engine.compile(ProgramId(kind, tower.buckets[-1]))
        stages[kind] = stage | {"held": stage["added"] + sum(stage["arguments"][kind == "merge_patches" : -2])}
    return {"stages": stages, "workspace": tower.workspace_bytes, "buckets": tower.buckets}


def compile_small_steps(name, devices, steps):
    """For each (kind, size, whether cuBLAS makes the products), with one layer of each kind and one more."""
    engine = _Engine("h200", name, devices, all_layers=False)
    return [engine.compile(ProgramId(kind, size), cublas) for kind, size, cublas in steps]


def compile_steps(gpu, name, devices, replay, all_layers):
    """Without `all_layers`, one layer of each kind and one more, and no sampler, which test_sampler.py compiles."""
    engine = _Engine(gpu, name, devices, replay, all_layers)
    model, limits, tower = engine.model, engine.limits, engine.programs.tower
    rows, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
    prefill = engine.compile(ProgramId("prefill", tokens))
    memory = engine.programs.define(ProgramId("decode", rows))[1][0]
    resident = weight_bytes_per_device(model, devices) + pool_bytes(model, pool_sizes(limits), devices)
    resident += size_in_bytes(memory.page_table) + 8 * rows * model.config.vocab_size + prefill["arguments"][-1]
    if tower:
        resident += size_in_bytes(engine.vision.tower) + tower.workspace_bytes
    return {
        "prefill": prefill,
        "decode": engine.compile(ProgramId("decode", rows)),
        "sample": engine.compile(ProgramId("sample", rows)) if all_layers else None,
        "transfers": [engine.compile(program) for program in _TRANSFERS if replay],
        "sublayers": sum(part is not None for layer in engine.layers for part in layer),
        "step workspace": workspace_bytes(model.config, tokens, 0, devices) - size_in_bytes(memory.residual),
        "workspace": workspace_bytes(model.config, tokens, rows, devices),
        "resident": resident,
        "memory": engine.memory_bytes,
        "smallest_state_or_page_pool": min(size_in_bytes(_part(pool[0])) for pool in memory.pools),
    }


def compile_speculation(name, devices, method, programs):
    """Each (kind, size) on an H100, with one layer of each kind and one more. A size of None is the largest."""
    engine = _Engine("h100", name, devices, all_layers=False, method=method)
    config, limits = engine.model.config, engine.limits
    rows, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
    largest = {"prefill": tokens, "decode": rows, "draft": rows}
    sized = [ProgramId(kind, size or largest.get(kind, limits.max_run_tokens)) for kind, size in programs]
    return {
        "programs": [engine.compile_any(program) for program in sized],
        "sublayers": sum(part is not None for layer in engine.layers for part in layer),
        "step workspace": workspace_bytes(config, tokens, 0, devices) - 4 * (tokens + 1) * config.hidden_size,
        "run workspace": _run_bytes(engine.model, limits.max_run_tokens, devices),
    }

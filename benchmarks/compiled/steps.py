"""Compile one of the engine's programs for an absent GPU, and sum its launches by layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from benchmarks.compiled.absent_gpu import Kernel, compile_for
from benchmarks.compiled.launches import Launch, find_launches
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.programs import COMPILER_OPTIONS, Programs


class LayerCost(NamedTuple):
    """Launches by kind, with the layer's norm, and the bytes that the kind "other" moves."""

    kernels: int
    products: int
    others: int
    other_bytes: int

    @property
    def launches(self) -> int:
        return self.kernels + self.products + self.others


def compile_program(
    gpu: str, programs: Programs, program: ProgramId, *, cublas: bool = False
) -> tuple[jax.stages.Compiled, list[Kernel]]:
    """With `cublas`, as on a card where that library wins every product against XLA's own."""
    function, arguments, donated = programs.define(program)
    options = {**COMPILER_OPTIONS, **({"xla_gpu_enable_triton_gemm": False} if cublas else {})}
    return compile_for(gpu, function, *arguments, donate_argnums=donated, compiler_options=options)


def step_launches(compiled: jax.stages.Compiled, programs: Programs, step: ProgramId) -> list[Launch]:
    """Of a prefill or decode step. The stored arrays are the pools, the page table and the weights' matrices."""
    memory, weights, *_ = programs.define(step)[1]
    pools = map(shape_on_device, jax.tree.leaves((memory.pools, memory.page_table)))
    matrices = [shape for shape in map(shape_on_device, weights) if len(shape) > 1 and min(shape[-2:]) > 1]
    return find_launches(compiled.as_text() or "", {*pools, *matrices})


def layer_costs(launches: Sequence[Launch]) -> dict[str, LayerCost]:
    """For the second layer of each kind, if there is one: the first takes the embedding, and the last the output."""
    costs = {}
    for kind in ("recurrent", "attention", "mlp"):
        layers = list(dict.fromkeys(launch.layer for launch in launches if launch.layer.startswith(kind)))
        layers.sort(key=lambda layer: int(layer.partition("_")[2]))
        if layers:
            costs[kind] = cost([launch for launch in launches if launch.layer == layers[:2][-1]])
    return costs


def cost(launches: Sequence[Launch]) -> LayerCost:
    kinds = [launch.kind for launch in launches]
    moved = sum(launch.moved_bytes for launch in launches)
    return LayerCost(kinds.count("kernel"), kinds.count("product"), kinds.count("other"), moved)


def shape_on_device(array: Any) -> tuple[int, ...]:
    return tuple(array.sharding.shard_shape(array.shape))

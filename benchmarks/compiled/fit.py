"""Whether a whole model fits a card, by the memory that its largest programs take once they are compiled."""

from typing import Any, NamedTuple

import jax

from benchmarks.compiled.launches import whole_reads
from benchmarks.compiled.planned import Planned
from benchmarks.compiled.steps import compile_program, shape_on_device
from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.loading.weights import all_parameters, size_in_bytes
from hybridlm.runner.definition import ProgramId


class Compiled(NamedTuple):
    kind: str
    size: int
    added_bytes: int
    """Its temporaries, and the results that take the place of no argument."""
    narrow_kernels: int
    spill_bytes: int
    widened: list[str]
    """XLA's own launches that read all of a narrow matrix, which they can only do to widen or copy it."""


class Fit(NamedTuple):
    """Bytes are one card's."""

    sequences: int
    cache_tokens: int
    weight_bytes: int
    pool_bytes: int
    """With the page table and the sampler's tables."""
    programs: list[Compiled]
    tower_workspace_bytes: int
    usable_bytes: int

    @property
    def peak_bytes(self) -> int:
        """A step is in flight behind another, so every program's additions count at once."""
        added = sum(program.added_bytes for program in self.programs)
        return self.weight_bytes + self.pool_bytes + added + self.tower_workspace_bytes


def measure_fit(planned: Planned) -> Fit:
    programs, limits = planned.programs, planned.programs.limits
    rows = limits.max_num_seqs
    largest = ProgramId("prefill", limits.max_num_batched_tokens), ProgramId("decode", rows), ProgramId("sample", rows)
    memory, weights, *_, embeddings = programs.define(largest[0])[1]
    sampler_state = programs.define(largest[-1])[1][0]
    return Fit(
        sequences=rows,
        cache_tokens=limits.kv_cache_tokens,
        weight_bytes=_bytes_on_device(weights) + size_in_bytes(planned.vision and planned.vision.tower),
        pool_bytes=_bytes_on_device((memory, embeddings, sampler_state)),
        programs=[compile_one(planned, program) for program in largest],
        tower_workspace_bytes=programs.tower.workspace_bytes if programs.tower else 0,
        usable_bytes=planned.usable_bytes,
    )


def compile_one(planned: Planned, program: ProgramId) -> Compiled:
    compiled, kernels = compile_program(planned.gpu, planned.programs, program)
    memory: Any = compiled.memory_analysis()
    codes = {
        param.splits.values.codes.part_shape(weight.values.codes.shape, planned.programs.group.size)
        for param in all_parameters(planned.model, None, planned.draft).values()
        if isinstance(weight := param.get_value(), NarrowWeight)
    }
    return Compiled(
        *program,
        added_bytes=memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        narrow_kernels=sum(kernel.name.startswith("narrow") for kernel in kernels),
        spill_bytes=sum(kernel.spill_bytes for kernel in kernels),
        widened=whole_reads(compiled.as_text() or "", codes),
    )


def _bytes_on_device(arrays: Any) -> int:
    return size_in_bytes(
        [jax.ShapeDtypeStruct(shape_on_device(array), array.dtype) for array in jax.tree.leaves(arrays)]
    )

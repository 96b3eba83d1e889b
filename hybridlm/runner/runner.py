"""Owns the device's pools and sends it one plan after another, without waiting for any."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from hybridlm.cache.transfers import Transfer
from hybridlm.loading.vision import Vision
from hybridlm.loading.weights import num_parameters, size_in_bytes
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.parallel.group import DeviceGroup
from hybridlm.parallel.split import REPLICATED
from hybridlm.runner import scorer
from hybridlm.runner.buckets import Buckets, round_up
from hybridlm.runner.compiler import Compiler
from hybridlm.runner.definition import ADMIT, ALLOCATE, ProgramId, StepStage
from hybridlm.runner.mover import Mover
from hybridlm.runner.packing import padded
from hybridlm.runner.programs import Memory, Programs
from hybridlm.runner.row_settings import RowSettings, Sampling
from hybridlm.runner.sampler import SamplerState, Samples
from hybridlm.runner.tower_programs import TowerPrograms
from hybridlm.runner.warm_up import all_programs, first_programs
from hybridlm.scheduler import Limits, Plan, Sequence
from pallas_kernels import Backend


class Runner:
    memory: Memory
    mover: Mover
    embeddings: jax.Array | None
    sampler_state: SamplerState

    def __init__(
        self,
        model: Decoder,
        group: DeviceGroup,
        limits: Limits,
        backend: Backend,
        *,
        max_logprobs: int,
        on_gpu: bool,
        vision: Vision | None = None,
        draft: DraftLayer | None = None,
    ) -> None:
        def programs(model: Decoder, vision: Vision | None, draft: DraftLayer | None) -> Programs:
            tower = vision and TowerPrograms(vision, limits.max_model_len, on_gpu=on_gpu, backend=backend)
            return Programs(model, group, limits, backend, max_logprobs, tower, draft)

        self.programs = programs(model, vision, draft)
        vision_shapes = vision and vision._replace(tower=_shapes(vision.tower))
        self.compiler = Compiler(programs(_shapes(model), vision_shapes, _shapes(draft)))
        self.has_draft_layer = draft is not None
        weakref.finalize(self, self.compiler.stop)
        self.weight_bytes = size_in_bytes((model, draft, vision and vision.tower))
        self.buckets = Buckets.fit(limits, num_parameters(model) + num_parameters(draft), on_gpu=on_gpu)
        self._limits = limits
        self.settings = RowSettings(limits.max_num_seqs, model.config.vocab_size)
        self._samples_wires = {size: self.programs.samples_wire(size) for size in self.buckets.rows}
        self._allocate()

    def warm_up(self, *, in_background: bool) -> None:
        """Afterwards no step compiles. `in_background`, it returns once a few programs can stand in for the others."""
        sizes = self.buckets, self._limits, self.programs.tower, self.has_draft_layer
        first = first_programs(*sizes) if in_background else all_programs(*sizes)
        self.compiler.compile_now(first)
        if others := [program for program in all_programs(*sizes) if program not in first]:
            self.compiler.compile_in_background(others)

    def trim(self, tokens: int, decodes: int, queued: int) -> int:
        """`Buckets.trim`, to the sizes that are ready."""
        ready = self.buckets._replace(tokens=self.compiler.ready_sizes("prefill", self.buckets.tokens))
        return ready.trim(tokens, decodes, queued)

    def replace_pools(self) -> None:
        """After a failed step, which may have consumed them. The old ones go first, as both may not fit."""
        for name in ("memory", "embeddings", "sampler_state"):
            vars(self).pop(name, None)
        self._allocate()

    def transfer(self, transfers: list[Transfer]) -> None:
        self.memory = self.memory._replace(pools=self.mover.run(self.memory.pools, transfers))

    def dispatch(self, plan: Plan, sampling_of: Callable[[Sequence], Sampling]) -> Any:
        """Start a step's forward pass, unless it has none or one for the `Verifier`.

        Returns what `sample` takes, which is ready when the pass is.
        """
        self.transfer(plan.transfers)
        self.mover.prefetch(plan.prefetch)
        if plan.admitted:
            self._admit(plan, sampling_of)
        if not plan or plan.runs:
            return None

        if plan.encodes:
            assert self.programs.tower is not None and self.embeddings is not None
            tower, compiler = self.programs.tower, self.compiler
            self.embeddings = tower.encode(compiler.__getitem__, self.embeddings, plan.encodes, compiler.is_ready)
        if plan.trees:
            num_tokens = len(plan.decodes) + sum(len(segment.tokens) for segment in plan.segments)
            forward = self._smallest_ready("prefill", num_tokens, self.buckets.tokens)
        else:
            forward = self._smallest_ready("decode", len(plan.decodes), self.buckets.rows)
        weights, batch = self.programs.weights, self.programs.pack(plan, forward)
        last_tokens = self.sampler_state.last_tokens
        self.memory, residual = self.compiler[forward](self.memory, weights, last_tokens, batch, self.embeddings)
        return residual

    def score(self, plan: Plan) -> list[scorer.Scores]:
        """Start on the queries of the pass that was dispatched last."""
        operands = self.memory.residual, self.programs.head_weights
        return [
            scorer.Scores(targets, self.compiler[ProgramId("score", len(inputs.places))](*operands, inputs))
            for targets, inputs in scorer.batches(plan, self.compiler.ready_sizes("score", self.buckets.queries))
        ]

    def sample(self, plan: Plan, residual: jax.Array, masks: Mapping[int, np.ndarray]) -> Callable[[], Samples]:
        """Returns what waits for the samples. `masks` are those of the constrained rows, by index in `plan.sampled`."""
        size = self._smallest_ready("sample", len(plan.sampled), self.buckets.rows).size
        rows, positions = padded(plan.decodes.columns[0], size, -1), padded(plan.decodes.columns[1] + 1, size, 0)
        for index, seat in enumerate(plan.sampled[len(plan.decodes) :], len(plan.decodes)):
            rows[index], positions[index] = seat.row, seat.position
        words = self.settings.gather(rows, positions)
        samples, self.sampler_state = self.compiler[ProgramId("sample", size)](
            self.sampler_state, self.programs.head_weights, residual, words, self.all_masks(size, masks)
        )
        # No copy to the host starts here. The last step may never be read, and a copy that ends while Python shuts
        # down aborts the process.
        wire = self._samples_wires[size]
        return lambda: wire.unpack(np.asarray(samples))

    def _smallest_ready(self, kind: StepStage, size: int, sizes: list[int]) -> ProgramId:
        return ProgramId(kind, round_up(size, self.compiler.ready_sizes(kind, sizes)))

    def all_masks(self, size: int, masks: Mapping[int, np.ndarray]) -> Any:
        if not masks:
            return self._no_masks[size]
        rows = self.programs.empty_masks(size)
        rows[list(masks)] = list(masks.values())
        return rows

    def _allocate(self) -> None:
        # On the device already, so that a step without constraints or penalties sends none.
        masks = {size: self.programs.empty_masks(size) for size in {*self.buckets.rows, *self.buckets.runs}}
        no_row = np.int32(self._limits.max_num_seqs), *self.programs.empty_tables()  # a write past the end is dropped
        self._no_masks, self._no_row = jax.device_put((masks, no_row), self.programs.group.sharding(REPLICATED))
        self.mover = Mover(self.programs, self.compiler)
        self.memory, self.embeddings, self.sampler_state = self.compiler[ALLOCATE]()

    def _admit(self, plan: Plan, sampling_of: Callable[[Sequence], Sampling]) -> None:
        table, state, no_entries = self.memory.page_table, self.sampler_state, (padded([], ADMIT.size, -1),) * 3
        for entries, row in zip_longest(_page_table_entries(plan), self._set_samplings(plan, sampling_of)):
            table, state = self.compiler[ADMIT](table, state, entries or no_entries, row or self._no_row)
        self.memory, self.sampler_state = self.memory._replace(page_table=table), state

    def _set_samplings(self, plan: Plan, sampling_of: Callable[[Sequence], Sampling]) -> Iterator[tuple[Any, ...]]:
        """Yields each new row that needs the sampler's tables, with them."""
        for seat, _ in plan.admitted:
            if seat.sequence.draws:
                self.settings.set(seat.row, sampling := sampling_of(seat.sequence))
                if sampling.adjusted:
                    yield np.int32(seat.row), *sampling.tables(seat.sequence.tokens)


def _page_table_entries(plan: Plan) -> Iterator[tuple[Any, ...]]:
    """The table stays on the device, so a step's transfers do not grow with the length of its sequences."""
    rows = np.concatenate([np.full(len(pages), seat.row) for seat, pages in plan.admitted])
    positions = np.concatenate([np.arange(len(pages)) for _, pages in plan.admitted])
    all_pages = np.concatenate([pages for _, pages in plan.admitted])
    size = ADMIT.size
    for start in range(0, len(rows), size):
        yield tuple(padded(column[start : start + size], size, -1) for column in (rows, positions, all_pages))


def _shapes[Module](module: Module) -> Module:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), module)

"""Owns the device's pools and sends it one plan after another, without waiting for any."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from hybridlm.cache.transfers import Transfer
from hybridlm.loading.vision import Vision
from hybridlm.models.decoder import Decoder
from hybridlm.parallel.group import DeviceGroup
from hybridlm.parallel.split import REPLICATED
from hybridlm.runner import scorer
from hybridlm.runner.buckets import Buckets, round_up
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.mover import PAGE_MOVES, SETTLE, SLOT_MOVES, Mover
from hybridlm.runner.packing import padded
from hybridlm.runner.programs import Memory, Programs
from hybridlm.runner.row_settings import RowSettings, Sampling
from hybridlm.runner.sampler import SamplerState, Samples
from hybridlm.runner.tower_programs import TowerPrograms
from hybridlm.scheduler import Limits, Plan, Sequence
from pallas_kernels import Backend

_WRITE_PAGE_TABLE = ProgramId("write_page_table", 8192)
_SET_SAMPLER_ROW = ProgramId("set_sampler_row", 1)


class Runner:
    memory: Memory
    mover: Mover
    embeddings: jax.Array | None
    _sampler_state: SamplerState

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
    ) -> None:
        tower = None if vision is None else TowerPrograms(vision, limits.max_model_len, on_gpu=on_gpu, backend=backend)
        self.programs = Programs(model, group, limits, backend, max_logprobs, tower)
        self.buckets = Buckets.fit(limits, sum(weight.size for weight in self.programs.weights), on_gpu=on_gpu)
        self._limits = limits
        self._settings = RowSettings(limits.max_num_seqs, model.config.vocab_size)
        self._samples_wires = {size: self.programs.samples_wire(size) for size in self.buckets.rows}
        self._allocate()

    def warm_up(self) -> None:
        self.programs.warm_up(
            [
                *(ProgramId("prefill", size) for size in self.buckets.tokens),
                *(ProgramId("decode", size) for size in self.buckets.rows),
                *(ProgramId("sample", size) for size in self.buckets.rows),
                *(ProgramId("score", size) for size in self.buckets.queries),
                _WRITE_PAGE_TABLE,
                _SET_SAMPLER_ROW,
                *([SETTLE] if self._limits.ring_length or self._limits.snapshot_interval else []),
                *(PAGE_MOVES if self._limits.host.capacity else []),
                *(SLOT_MOVES if self._limits.host.capacity and not self._limits.stateless else []),
                *(self.programs.tower.programs if self.programs.tower else []),
            ]
        )

    def replace_pools(self) -> None:
        """After a failed step, which may have consumed them. The old ones go first, as both may not fit."""
        for name in ("memory", "embeddings", "_sampler_state"):
            vars(self).pop(name, None)
        self._allocate()

    def transfer(self, transfers: list[Transfer]) -> None:
        self.memory = self.memory._replace(pools=self.mover.run(self.memory.pools, transfers))

    def dispatch(self, plan: Plan, sampling_of: Callable[[Sequence], Sampling]) -> Any:
        """Start a step's forward pass, if it has one. Returns what `sample` takes, which is ready when the pass is."""
        self.transfer(plan.transfers)
        self.mover.prefetch(plan.prefetch)
        if plan.admitted:
            self._write_page_tables(plan)
        for seat, _ in plan.admitted:
            if seat.sequence.draws:
                self._set_sampling(seat.row, sampling_of(seat.sequence), seat.sequence.tokens)
        if not plan:
            return None

        if plan.encodes:
            assert self.programs.tower is not None and self.embeddings is not None
            self.embeddings = self.programs.tower.encode(self.programs.__getitem__, self.embeddings, plan.encodes)
        if plan.trees:
            num_tokens = len(plan.decodes) + sum(len(segment.tokens) for segment in plan.segments)
            forward = ProgramId("prefill", round_up(num_tokens, self.buckets.tokens))
        else:
            forward = ProgramId("decode", round_up(len(plan.decodes), self.buckets.rows))
        weights, batch = self.programs.weights, self.programs.pack(plan, forward)
        last_tokens = self._sampler_state.last_tokens
        self.memory, residual = self.programs[forward](self.memory, weights, last_tokens, batch, self.embeddings)
        return residual

    def score(self, plan: Plan) -> list[scorer.Scores]:
        """Start on the queries of the pass that was dispatched last."""
        operands = self.memory.residual, self.programs.head_weights
        return [
            scorer.Scores(targets, self.programs[ProgramId("score", len(inputs.places))](*operands, inputs))
            for targets, inputs in scorer.batches(plan, self.buckets.queries)
        ]

    def sample(self, plan: Plan, residual: jax.Array, masks: Mapping[int, np.ndarray]) -> Callable[[], Samples]:
        """Returns what waits for the samples. `masks` are those of the constrained rows, by index in `plan.sampled`."""
        size = round_up(len(plan.sampled), self.buckets.rows)
        rows, positions = padded(plan.decodes.columns[0], size, -1), padded(plan.decodes.columns[1] + 1, size, 0)
        for index, seat in enumerate(plan.sampled[len(plan.decodes) :], len(plan.decodes)):
            rows[index], positions[index] = seat.row, seat.position
        words = self._settings.gather(rows, positions)
        samples, self._sampler_state = self.programs[ProgramId("sample", size)](
            self._sampler_state, self.programs.head_weights, residual, words, self._all_masks(size, masks)
        )
        # No copy to the host starts here. The last step may never be read, and a copy that ends while Python shuts
        # down aborts the process.
        wire = self._samples_wires[size]
        return lambda: wire.unpack(np.asarray(samples))

    def _all_masks(self, size: int, masks: Mapping[int, np.ndarray]) -> Any:
        if not masks:
            return self._no_masks[size]
        rows = self.programs.empty_masks(size)
        rows[list(masks)] = list(masks.values())
        return rows

    def _allocate(self) -> None:
        # On the device already, so that a step without constraints sends none.
        masks = {size: self.programs.empty_masks(size) for size in self.buckets.rows}
        self._no_masks = jax.device_put(masks, self.programs.group.sharding(REPLICATED))
        self.mover = Mover(self.programs)
        self.memory = self.programs.empty_memory()
        self.embeddings = self.programs.empty_embeddings()
        self._sampler_state = self.programs.empty_sampler_state()

    def _write_page_tables(self, plan: Plan) -> None:
        """The table stays on the device, so a step's transfers do not grow with the length of its sequences."""
        rows = np.concatenate([np.full(len(pages), seat.row) for seat, pages in plan.admitted])
        positions = np.concatenate([np.arange(len(pages)) for _, pages in plan.admitted])
        all_pages = np.concatenate([pages for _, pages in plan.admitted])
        size, table = _WRITE_PAGE_TABLE.size, self.memory.page_table
        for start in range(0, len(rows), size):
            entries = (padded(column[start : start + size], size, -1) for column in (rows, positions, all_pages))
            table = self.programs[_WRITE_PAGE_TABLE](table, *entries)
        self.memory = self.memory._replace(page_table=table)

    def _set_sampling(self, row: int, sampling: Sampling, tokens: list[int]) -> None:
        self._settings.set(row, sampling)
        if sampling.adjusted:
            tables = sampling.tables(tokens)
            self._sampler_state = self.programs[_SET_SAMPLER_ROW](self._sampler_state, np.int32(row), *tables)

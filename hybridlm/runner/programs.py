"""Defines the few programs that run on the device, each for the sizes of one bucket axis."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from hybridlm.layers.batch import Batch, PoolSizes, StepContext
from hybridlm.models.decoder import Decoder, Pools
from hybridlm.models.draft_layer import DraftLayer, DraftPool
from hybridlm.parallel.group import DeviceGroup
from hybridlm.parallel.split import REPLICATED
from hybridlm.runner import pool_access, sampler, scorer
from hybridlm.runner.definition import Definition, FlatModule, ProgramId
from hybridlm.runner.packing import Wire, pack, padded
from hybridlm.runner.row_settings import NUM_WORDS, sampler_inputs
from hybridlm.runner.run_programs import RUN_STAGES, RunPrograms
from hybridlm.runner.tower_programs import STAGES, TowerPrograms
from hybridlm.scheduler import Limits, Plan
from pallas_kernels import Backend

# XLA starts to compute values twice once a program's arguments pass 80% of a GPU's memory, as weights and pools do by
# design. The workspace has been planned already. XLA would also join the products of one input, by concatenating their
# weights in every step. On a CPU, the default scheduler takes more memory for a step's temporaries and is no faster.
COMPILER_OPTIONS = MappingProxyType(
    {
        "xla_disable_hlo_passes": "rematerialization,dot-merger",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
)

type HeadWeights = dict[int, jax.Array]
"""By their index among all weights."""


class Memory(NamedTuple):
    """What a forward pass updates in place."""

    pools: Pools
    page_table: jax.Array  # [max_num_seqs, max_model_len]
    residual: jax.Array  # [max_num_batched_tokens + 1, hidden], of the latest prefill, for its queries


class Programs:
    """Needs only the shapes of the model's weights."""

    def __init__(
        self,
        model: Decoder,
        group: DeviceGroup,
        limits: Limits,
        backend: Backend,
        max_logprobs: int,
        tower: TowerPrograms | None = None,
        draft: DraftLayer | None = None,
    ) -> None:
        self.group = group
        self.tower = tower
        self._model, self._draft = FlatModule(model), None if draft is None else FlatModule(draft)
        modules: list[FlatModule[Any]] = [self._model] if self._draft is None else [self._model, self._draft]
        self.weights = [weight for module in modules for weight in module.weights]
        self.weight_splits = [split for module in modules for split in module.splits]
        # A call pays for each argument, so the programs that only compute logits get no layer's weights.
        in_layers = {id(leaf) for leaf in jax.tree.leaves(model.layers)}
        self.head_weights = {index: each for index, each in enumerate(self.weights) if id(each) not in in_layers}
        self.head_splits = {index: self.weight_splits[index] for index in self.head_weights}
        self._pool_shapes, self._pool_splits = describe_pools(model, draft, pool_sizes(limits))
        self.memory_splits = Memory(self._pool_splits, *cast(Any, [REPLICATED] * 2))
        self.block_splits = pool_access.block_splits(self._pool_splits)
        self.config, self._dtype, self._window_size = model.config, model.dtype, model.config.window_size
        self.limits = limits
        self.backend: Backend = backend
        self.num_ranked = min(max_logprobs + 1, model.config.vocab_size)
        self._wires: dict[ProgramId, Wire[Batch]] = {}

    @property
    def block_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of one item in each array of a block, as a single device would hold it."""
        places = dict.fromkeys(("pages", "slot"), padded([], 1, 0))
        block = jax.eval_shape(pool_access.read_both, self._pool_shapes, places)
        return {name: jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for name, array in block.items()}

    def context(self, batch: Batch, page_table: jax.Array) -> StepContext:
        """With the pages of the decoding tokens in the table."""
        decoding = len(batch.decode.lengths)
        pages = jnp.where(batch.decode.lengths > 0, batch.write_pages[:decoding], -1)
        page_table = _write_page_table(page_table, batch.rows[:decoding], batch.positions[:decoding], pages)
        return StepContext(batch, page_table, self.backend, self.limits.max_drafts)

    def run_model(
        self,
        memory: Memory,
        weights: list[jax.Array],
        batch: Batch,
        tokens: jax.Array,
        embeddings: jax.Array | None = None,
    ) -> tuple[Memory, jax.Array]:
        """Also returns the residual stream of all tokens."""
        (model, draft), context = self._rebuild(weights), self.context(batch, memory.page_table)
        inputs = model.embed(tokens)
        if embeddings is not None and batch.prefill is not None and (rows := batch.prefill.embedding_rows) is not None:
            inputs = jnp.where(rows[:, None] >= 0, embeddings.at[rows].get(mode="clip"), inputs)
        residual, pools = model(inputs, memory.pools, context)
        if draft is not None:
            with jax.named_scope("draft_layer"):
                own: Any = draft.follow(inputs, model.norm(residual), cast(DraftPool, memory.pools[-1]), context)
            pools.append(own)
        return memory._replace(pools=pools, page_table=context.page_table), residual

    def outside_layers(self, weights: HeadWeights) -> tuple[Decoder, DraftLayer | None]:
        """The decoder without its layers, and the draft layer."""
        return self._rebuild([weights.get(index) for index in range(len(self.weights))])

    def _rebuild(self, weights: Sequence[jax.Array | None]) -> tuple[Decoder, DraftLayer | None]:
        count = len(self._model.weights)
        draft = None if self._draft is None else self._draft.rebuild(weights[count:])
        return self._model.rebuild(weights[:count]), draft

    def empty_masks(self, rows: int) -> np.ndarray:
        return np.zeros((rows, sampler.mask_words(self.config.vocab_size)), np.uint32)

    def empty_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """One row of the sampler's token facts and of its biases."""
        return np.zeros(self.config.vocab_size, np.int32), np.zeros(self.config.vocab_size, np.float32)

    def pack(self, plan: Plan, program: ProgramId) -> np.ndarray:
        return self._wire(program).pack(self._batch(plan, program))

    def _wire(self, program: ProgramId) -> Wire[Batch]:
        if program not in self._wires:
            self._wires[program] = Wire(self._batch(Plan(), program))
        return self._wires[program]

    def samples_wire(self, rows: int) -> Wire[sampler.Samples]:
        return Wire(sampler.samples_shapes(rows, self.num_ranked))

    def _batch(self, plan: Plan, program: ProgramId) -> Batch:
        with_prefill = program.kind == "prefill"
        return pack(plan, self.limits, self._window_size, num_tokens=program.size, with_prefill=with_prefill)

    def define(self, program: ProgramId) -> tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]:
        """The function for the whole group, its abstract arguments, and which of them are donated."""
        function, arguments, donated, splits, result_splits = self._definition(program)
        return self.group.on_each(function, splits, result_splits), self.group.describe(arguments, splits), donated

    def _definition(self, program: ProgramId) -> Definition:
        embeddings = self._embeddings_shape()
        if self.tower is not None and embeddings is not None and program.kind in STAGES:
            return self.tower.define(program, embeddings)
        memory, state = self._memory_shapes(), self._sampler_shapes()
        if program.kind in ("draft", *RUN_STAGES):
            return RunPrograms(self).define(program, memory, state)
        integers = padded([], program.size, 0)
        match program.kind:
            case "prefill" | "decode":
                wire = self._wire(program)
                return Definition(
                    partial(self._forward, wire),
                    (memory, self.weights, state.last_tokens, wire.words, embeddings),
                    splits=(self.memory_splits, self.weight_splits, *[REPLICATED] * 3),
                    result_splits=(self.memory_splits, REPLICATED),
                )
            case "sample":
                residual = jax.ShapeDtypeStruct((self.limits.max_num_seqs, self.config.hidden_size), jnp.float32)
                words = np.zeros((program.size, NUM_WORDS), np.int32)
                arguments = state, self.head_weights, residual, words, self.empty_masks(program.size)
                return Definition(self._sample, arguments, splits=(REPLICATED, self.head_splits, *[REPLICATED] * 3))
            case "score":
                operands: tuple[Any, ...] = memory.residual, self.head_weights, scorer.score_inputs(program.size, [])
                return Definition(self._score, operands, (), (REPLICATED, self.head_splits, REPLICATED))
            case "admit":
                operands = memory.page_table, state, (integers,) * 3, (np.int32(0), *self.empty_tables())
                return Definition(_admit, operands, (0, 1))
            case "allocate":
                splits = self.memory_splits, REPLICATED, REPLICATED
                zeros = partial(self.group.zeros, (memory, embeddings, state), splits)
                return Definition(zeros, (), (), result_splits=splits)
        return self._pool_definition(program, memory.pools, integers)

    def _pool_definition(self, program: ProgramId, pools: Pools, indices: Any) -> Definition:
        splits = self._pool_splits
        if program.kind == "settle":
            settle = partial(pool_access.settle, backend=self.backend)
            return Definition(settle, (pools, *np.zeros(4, np.int32)), (0,), (splits, *[REPLICATED] * 4), splits)
        if program.kind == "exchange":
            places = {"pages": indices, "slot": indices[:1]}
            block = jax.eval_shape(pool_access.read_both, pools, places)
            argument_splits = splits, REPLICATED, self.block_splits, REPLICATED
            arguments = pools, places, block, places
            return Definition(pool_access.exchange, arguments, (0,), argument_splits, (splits, self.block_splits))
        names = pool_access.SLOT_ARRAYS if program.kind.endswith("slot") else pool_access.PAGE_ARRAYS
        read = partial(pool_access.read, names=names)
        block = jax.eval_shape(read, pools, indices)
        block_splits = {name: self.block_splits[name] for name in block}
        if program.kind.startswith("read"):
            return Definition(read, (pools, indices), (), (splits, REPLICATED), block_splits)
        return Definition(pool_access.write, (pools, indices, block), (0,), (splits, REPLICATED, block_splits), splits)

    def _memory_shapes(self) -> Memory:
        limits = self.limits
        page_table: Any = jax.ShapeDtypeStruct((limits.max_num_seqs, limits.max_model_len), jnp.int32)
        # With a row to spare, as a program that overwrote all of it would not reuse its memory.
        residual: Any = jax.ShapeDtypeStruct((limits.max_num_batched_tokens + 1, self.config.hidden_size), jnp.float32)
        return Memory(self._pool_shapes, page_table, residual)

    def _embeddings_shape(self) -> jax.ShapeDtypeStruct | None:
        """The pool that the vision tower writes and prefill reads."""
        shape = self.limits.embedding_rows, self.config.hidden_size
        return None if self.tower is None else jax.ShapeDtypeStruct(shape, self._dtype)

    def _sampler_shapes(self) -> sampler.SamplerState:
        return jax.eval_shape(lambda: sampler.empty_state(self.limits.max_num_seqs, self.config.vocab_size))

    def _forward(
        self,
        wire: Wire[Batch],
        memory: Memory,
        weights: list[jax.Array],
        last_tokens: jax.Array,
        words: jax.Array,
        embeddings: jax.Array | None,
    ) -> tuple[Memory, jax.Array]:
        """Also returns the residual stream of the rows that sample, [max_num_seqs, hidden] whatever the bucket."""
        batch = wire.unpack(words)
        tokens = last_tokens[batch.rows]
        if batch.prefill is not None:
            tokens = jnp.where(batch.prefill.tokens >= 0, batch.prefill.tokens, tokens)
        memory, residual = self.run_model(memory, weights, batch, tokens, embeddings)
        if batch.prefill is not None:
            memory = memory._replace(residual=jax.lax.dynamic_update_slice(memory.residual, residual, (0, 0)))
            residual = residual[batch.prefill.sampled]
        return memory, jnp.pad(residual, ((0, len(last_tokens) - len(residual)), (0, 0)))

    def _sample(
        self,
        state: sampler.SamplerState,
        weights: HeadWeights,
        residual: jax.Array,
        words: jax.Array,
        masks: jax.Array,
    ) -> tuple[jax.Array, sampler.SamplerState]:
        inputs = sampler_inputs(words)
        logits = self._logits(weights, residual[: len(inputs.row)])
        samples, state = sampler.sample(logits, state, inputs, masks, self.num_ranked, self.backend)
        return Wire(samples).pack(samples), state

    def _score(self, residual: jax.Array, weights: HeadWeights, inputs: scorer.ScoreInputs) -> scorer.ScoreOutputs:
        logits = self._logits(weights, residual[inputs.places])
        return scorer.score(logits, inputs, self.num_ranked, self.backend)

    def _logits(self, weights: HeadWeights, residual: jax.Array) -> jax.Array:
        return self.outside_layers(weights)[0].logits(residual)


def pool_sizes(limits: Limits) -> PoolSizes:
    counts = limits.kv_cache_tokens, limits.num_slots, limits.num_ring_rows, limits.ring_length
    return PoolSizes(*counts, limits.kv_cache_dtype)


def describe_pools(model: Decoder, draft: DraftLayer | None, sizes: PoolSizes) -> tuple[list[Any], list[Any]]:
    """Their shapes and their splits. The draft layer's pool comes last."""
    shapes, splits = model.config.pool_shapes(sizes, model.dtype), model.config.pool_splits(sizes)
    if draft is None:
        return shapes, splits
    return [*shapes, draft.pool_shapes(sizes)], [*splits, draft.pool_splits(sizes)]


def _admit(
    page_table: jax.Array, state: sampler.SamplerState, entries: tuple[jax.Array, ...], row: tuple[jax.Array, ...]
) -> tuple[jax.Array, sampler.SamplerState]:
    """Write `entries` of the page table, and set one `row` of the sampler. Either may be all padding."""
    return _write_page_table(page_table, *entries), sampler.set_row(state, *row)


def _write_page_table(table: jax.Array, rows: jax.Array, positions: jax.Array, pages: jax.Array) -> jax.Array:
    """An entry whose page is -1 is padding."""
    return table.at[jnp.where(pages >= 0, rows, -1), positions].set(pages, mode="drop", wrap_negative_indices=False)

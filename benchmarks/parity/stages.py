"""Runs the decoder's stages one at a time, each on transformers' input to it, so that no stage inherits an error.

The stages are the embedding, each layer, and the final norm with the head. They run the engine's own layers and
kernels, in programs of their own, so the engine's step has nothing to record.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hybridlm.cache import ZERO_SLOT
from hybridlm.layers.batch import Batch, StepContext
from hybridlm.loading.formats import narrow_as_stored
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import load_weights
from hybridlm.models.decoder import Decoder, DecoderConfig, LayerConfig
from hybridlm.options import Options
from hybridlm.parallel.split import REPLICATED
from hybridlm.runner.definition import FlatModule
from hybridlm.runner.device import find_device, find_group
from hybridlm.runner.packing import pack
from hybridlm.runner.programs import pool_sizes
from hybridlm.scheduler import Limits, Plan
from hybridlm.scheduler.plan import Segment

MAX_TOKENS = 512
HEAD_TOKENS = 8
"""The head is compared on the last few tokens only, as its output has the vocabulary's size."""


def stage_names(config: DecoderConfig) -> list[str]:
    def parts(layer: LayerConfig) -> str:
        return " and ".join(type(part).__name__.removesuffix("Config") for part in layer if part)

    layers = (f"layer {index} ({parts(layer)})" for index, layer in enumerate(config.layers))
    return ["the embedding", *layers, "the final norm and head"]


def run_stages(files: ModelFiles, options: Options, token_ids: list[int], streams: np.ndarray) -> list[np.ndarray]:
    """`streams` are [layers + 1, tokens, hidden]: the residual stream before each layer, and after the last."""
    device, group = find_device(None, options.tensor_parallel_size), find_group(options.tensor_parallel_size)
    model = Decoder(files.config, device.dtype(options.dtype))
    narrow_as_stored(files, model, None, None, group.size, device.backend(options.kernel_backend), options.load_format)
    load_weights(model, None, files, options.load_format, group)
    count, size = len(token_ids), max(64, 1 << (len(token_ids) - 1).bit_length())
    limits = Limits(size, max_num_seqs=1, max_num_batched_tokens=size, kv_cache_tokens=size, num_snapshot_slots=0)
    batch, sizes = _one_prompt(token_ids, limits, model.config.window_size), pool_sizes(limits)

    def run(function: Callable[..., jax.Array], module: nnx.Module, inputs: np.ndarray) -> np.ndarray:
        graph, state = nnx.split(module)
        weights, structure = jax.tree.flatten(state)
        return np.asarray(program(function, graph, structure, tuple(FlatModule(module).splits))(weights, inputs))

    @cache  # so layers of one kind compile once
    def program(function: Callable[..., jax.Array], graph: Any, structure: Any, splits: Any) -> Callable[..., Any]:
        def apply(weights: list[jax.Array], inputs: jax.Array) -> jax.Array:
            return function(nnx.merge(graph, jax.tree.unflatten(structure, weights)), inputs)

        return jax.jit(group.on_each(apply, (list(splits), REPLICATED), REPLICATED))

    def one_layer(block: Any, stream: jax.Array) -> jax.Array:
        alone = Decoder(replace(model.config, layers=(block.config,), embedding_scale=1.0), model.dtype)
        alone.layers[0] = block
        pools = jax.tree.map(
            lambda pool, split: jnp.zeros(split.part_shape(pool.shape, group.size), pool.dtype),
            shapes := alone.config.pool_shapes(sizes, model.dtype),
            jax.tree.broadcast(alone.config.pool_splits(sizes), shapes),
        )
        page_table = jnp.arange(size, dtype=jnp.int32)[None]
        context = StepContext(jax.tree.map(jnp.asarray, batch), page_table, device.backend(options.kernel_backend))
        return alone(jnp.pad(stream, ((0, size - count), (0, 0))), pools, context)[0][:count]

    return [
        run(_embed, model, np.array(token_ids, np.int32)),
        *map(partial(run, one_layer), model.layers, streams[:-1]),
        run(Decoder.logits, model, streams[-1, -HEAD_TOKENS:]),
    ]


def _embed(model: Decoder, tokens: jax.Array) -> jax.Array:
    return model.embed(tokens).astype(jnp.float32) * model.config.embedding_scale


def _one_prompt(token_ids: list[int], limits: Limits, window_size: int) -> Batch:
    pages = np.arange(len(token_ids), dtype=np.int32)
    segment = Segment(np.array(token_ids), pages, 0, 0, read_slot=ZERO_SLOT, write_slot=ZERO_SLOT + 1, samples=False)
    return pack(Plan(trees=[[segment]]), limits, window_size, num_tokens=limits.max_model_len, with_prefill=True)

"""All the cases for one model. A new kernel needs a case, and a test fails until it has one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybridlm.layers.attention import AttentionConfig
from hybridlm.self_check.attention_cases import attention_cases, vision_case
from hybridlm.self_check.case import Case, Draws
from hybridlm.self_check.recurrent_cases import recurrent_cases
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, grouped_matmul, sampling
from pallas_kernels.grouped_matmul.pallas_matmul import choose_tiling
from pallas_kernels.tiles import MATMUL_TIERS


def all_cases(shapes: Shapes) -> list[Case]:
    draws = Draws(shapes.dtype)
    cases: list[Case] = []
    for mixer in shapes.mixers:
        if isinstance(mixer, AttentionConfig):
            cases += attention_cases(mixer, shapes, draws)
        else:
            cases += recurrent_cases(mixer, shapes, draws)
    cases += (_grouped_product(stack, draws) for stack in shapes.stacks)
    if shapes.tower_heads is not None:
        cases.append(vision_case(*shapes.tower_heads, draws))
    return [*cases, _sampling(shapes)]


def _sampling(shapes: Shapes) -> Case:
    kernels = tuple(f"sampling_{stage}" for stage in ("summarize", "edit", "cutoff", "draw", "rank"))
    logits, known_settings, tables = sampling.example(shapes.vocab_size)

    def run(logits: jax.Array, settings: Any, tables: Any, *, backend: Backend) -> Any:
        # Given constants, XLA does not compile the branches that these rows do not take.
        settings = known_settings if backend == "xla" else settings
        return sampling.sample(logits, settings, tables, num_ranked=shapes.num_ranked, backend=backend)

    return Case(kernels, run, (logits, known_settings, tables), "float32")


def _grouped_product(stack: tuple[int, ...], draws: Draws) -> Case:
    """Once for each tiling. The number of rows selects it, so the same few rows are cut short or padded."""
    groups, outputs, inputs = stack
    doublings = (2**power for power in reversed(range((groups * MATMUL_TIERS[-1]).bit_length())))
    row_counts = sorted(
        {choose_tiling(rows, groups, outputs, inputs, draws.dtype): rows for rows in doublings}.values()
    )
    # Most groups are empty, and the last has more rows than any tile.
    group_of_row = np.repeat([0, groups // 3, groups // 2, groups - 1], [1, 3, 20, 150])
    sizes = [np.bincount(group_of_row[:rows], minlength=groups).astype(np.int32) for rows in row_counts]

    def run(
        x: jax.Array, matrix: jax.Array, signs: jax.Array, sizes: list[jax.Array], *, backend: Backend
    ) -> list[jax.Array]:
        weights = signs * matrix  # drawing a whole stack on the host would take seconds
        if backend == "xla":
            out = grouped_matmul.matmul(x, weights, sizes[-1], backend=backend)
            return [out[:rows] for rows in row_counts]
        resized = (jnp.pad(x, ((0, rows), (0, 0)))[:rows] for rows in row_counts)
        pairs = zip(resized, sizes, strict=True)
        return [grouped_matmul.matmul(rows, weights, each, backend=backend)[: len(x)] for rows, each in pairs]

    x, matrix = draws.activations(len(group_of_row), inputs), draws.activations(outputs, inputs)
    signs = (2 * draws.indices(2, groups, outputs, 1) - 1).astype(draws.dtype)
    return Case(("grouped_matmul",), run, (x, matrix, signs, sizes))

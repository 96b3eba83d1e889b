"""All the cases for one model. A new kernel needs a case, and a test fails until it has one."""

from typing import Any

import jax

from hybridlm.layers.attention import AttentionConfig
from hybridlm.self_check.attention_cases import attention_cases, vision_case
from hybridlm.self_check.case import Case, Draws
from hybridlm.self_check.product_cases import product_cases
from hybridlm.self_check.recurrent_cases import recurrent_cases
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, sampling


def all_cases(shapes: Shapes) -> list[Case]:
    draws = Draws(shapes.dtype)
    cases: list[Case] = []
    for mixer in shapes.mixers:
        if isinstance(mixer, AttentionConfig):
            cases += attention_cases(mixer, shapes, draws)
        else:
            cases += recurrent_cases(mixer, shapes, draws)
    cases += product_cases(shapes, draws)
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

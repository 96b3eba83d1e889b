"""Arguments for `sample` on which every branch of every kernel runs, to compare back ends on a new card."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pallas_kernels.sampling.rules import (
    ENDS_REQUEST,
    FLAGS,
    FLOATS,
    FORBIDDEN,
    IN_PROMPT,
    Settings,
    Tables,
    mask_words,
)

_ONE_BY_DEFAULT = ("temperature", "top_p", "repetition_penalty")
_PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25, "first_end_position": 99}


def settings_of(rows: Sequence[Mapping[str, float]]) -> Settings:
    """NumPy arrays. Fields that are left out change nothing in a plain draw. Each row has its own key and tables."""
    columns: dict[str, Any] = {}
    for name in Settings._fields:
        dtype = np.bool_ if name in FLAGS else np.float32 if name in FLOATS else np.int32
        columns[name] = np.array([row.get(name, name in _ONE_BY_DEFAULT) for row in rows], dtype)
    columns["position"] = np.arange(len(rows), dtype=np.int32)
    columns["row"] = len(rows) - 1 - columns["position"]
    columns["key"] = np.random.default_rng(0).integers(2**32, size=(len(rows), 2), dtype=np.uint32)
    return Settings(**columns)


def example(vocab_size: int) -> tuple[Any, Settings, Tables]:
    """NumPy arrays of 8 rows. The logits are multiples of a quarter, so they have many ties."""
    settings = settings_of(
        [
            {"temperature": 0, "num_likeliest": 21},
            {"num_likeliest": 3},
            {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
            {"temperature": 2, "top_p": 0.5},
            {"temperature": 2, "min_p": 0.05},
            {"temperature": 4, "top_k": 200, "num_likeliest": 21},
            {"top_k": 5, "adjusted": True, **_PENALTIES},
            {"top_p": 0.9, "constrained": True},
        ]
    )
    rng, rows = np.random.default_rng(0), len(settings.row)
    logits, biases = (np.round(rng.normal(size=(2, rows, vocab_size)) * 12) / 4).astype(np.float32)
    facts = rng.choice(np.array([0, 0, 1, 3, IN_PROMPT, ENDS_REQUEST, FORBIDDEN], np.int32), logits.shape)
    tables: list[Any] = [facts, biases, rng.integers(2**32, size=(rows, mask_words(vocab_size)), dtype=np.uint32)]
    return logits, settings, Tables(*tables)

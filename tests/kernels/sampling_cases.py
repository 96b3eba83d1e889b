"""Arguments for the tests of sampling."""

import numpy as np

from pallas_kernels import sampling
from pallas_kernels.sampling.examples import settings_of

VOCAB_SIZE = 20_011
"""More than XLA's shortlist and two of a kernel's tiles, and no multiple of a block."""
_PENALTIES = {"adjusted": True, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
RECORDED_SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 1.7},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 3, "top_k": 50},
    {"temperature": 2, "top_k": 3000, "top_p": 0.7},
    {"top_p": 0.3},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 0, "first_end_position": 10**6, **_PENALTIES},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01, **_PENALTIES},
    {"top_p": 0.8, "constrained": True},
]


def arguments(logits, **fields):
    """All rows get the same `fields`, and each its own key and position."""
    masks = np.zeros((len(logits), sampling.mask_words(logits.shape[1])), np.uint32)
    tables = sampling.Tables(np.zeros(logits.shape, np.int32), np.zeros_like(logits), masks)
    return logits, settings_of([fields] * len(logits)), tables


def recorded_case(index):
    """From a generator whose stream NumPy never changes. Half of the rows have many ties."""
    rng, shape = np.random.RandomState(index), (8, VOCAB_SIZE)
    logits, biases = (rng.normal(size=(2, *shape)) * [[[2.5]], [[1]]]).astype(np.float32)
    logits[::2] = np.round(logits[::2] * 2) / 2
    facts = np.int32([0, 0, 1, 4, sampling.IN_PROMPT, sampling.ENDS_REQUEST, sampling.FORBIDDEN])
    masks, keys = (rng.randint(2**32, size=(8, size), dtype=np.uint32) for size in (sampling.mask_words(VOCAB_SIZE), 2))
    settings = settings_of([RECORDED_SETTINGS[index]] * 8)._replace(
        key=keys, position=np.int32(rng.randint(10**6, size=8))
    )
    return logits, settings, sampling.Tables(rng.choice(facts, shape), biases, masks)

"""Draws a token from each row of logits, and ranks tokens, without a sort of the vocabulary."""

from pallas_kernels.sampling.api import rank, sample
from pallas_kernels.sampling.examples import example
from pallas_kernels.sampling.rules import ENDS_REQUEST, FORBIDDEN, IN_PROMPT, Ranking, Settings, Tables, mask_words

__all__ = [
    "ENDS_REQUEST",
    "FORBIDDEN",
    "IN_PROMPT",
    "Ranking",
    "Settings",
    "Tables",
    "example",
    "mask_words",
    "rank",
    "sample",
]

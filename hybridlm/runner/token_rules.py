"""What a request's settings say about single tokens. The lists can be as long as the vocabulary, so they exist once."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hybridlm.runner.sampler import ENDS_REQUEST, FORBIDDEN, mask_words
from hybridlm.sampling_params import SamplingParams

_LARGEST_BIAS = 1e30  # finite in float32


class TokenRules:
    """For every completion of every request that has `params`, which must not change."""

    def __init__(self, params: SamplingParams, eos_token_ids: frozenset[int], vocab_size: int) -> None:
        self.params = params
        self.stop_token_ids = frozenset(params.stop_token_ids or ())
        self.end_token_ids = self.stop_token_ids if params.ignore_eos else self.stop_token_ids | eos_token_ids
        self._vocab_size = vocab_size
        biases = params.logit_bias or {}
        self._ends = np.array(list(self.end_token_ids), np.int32)
        self._allowed = np.array(params.allowed_token_ids or (), np.int32)
        self._biased = np.array(list(biases), np.int32)
        self._biases = np.clip(list(biases.values()), -_LARGEST_BIAS, _LARGEST_BIAS)

    def tables(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """New arrays for a row of the sampler: the token facts before any token is seen, and the biases."""
        facts = np.full(self._vocab_size, FORBIDDEN if len(self._allowed) else 0, np.int32)
        facts[self._allowed] = 0
        facts[self._ends] |= ENDS_REQUEST
        biases = np.zeros(self._vocab_size, np.float32)
        biases[self._biased] = self._biases
        return facts, biases

    @cached_property
    def allowed_mask(self) -> NDArray[np.uint32]:
        """`allowed_token_ids` in the form of a constraint's mask."""
        bits = np.zeros(32 * mask_words(self._vocab_size), bool)
        bits[self._allowed] = True
        return np.packbits(bits, bitorder="little").view("<u4")

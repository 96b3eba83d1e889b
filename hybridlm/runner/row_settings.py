"""The host's copy of each row's sampling settings, in the form that the sampler takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridlm.runner.sampler import ENDS_REQUEST, IN_PROMPT, SamplerInputs
from hybridlm.sampling_params import SamplingParams

_GREEDY_BELOW = 1e-5
_SMALLEST, _LARGEST = 1e-30, 1e30  # settings stay positive and finite in float32


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one sequence draws its tokens."""

    params: SamplingParams
    key: tuple[int, int]
    prompt_token_ids: list[int]
    end_token_ids: frozenset[int]

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)

    @property
    def adjusted(self) -> bool:
        params = self.params
        penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        return bool(penalized or params.logit_bias or params.min_tokens)

    def tables(self, tokens: list[int], vocab_size: int) -> tuple[Any, Any]:
        """The row's token facts and biases, given the prompt and the output so far."""
        output = np.array(tokens[self.num_prompt_tokens :], np.int64)
        facts = np.bincount(output, minlength=vocab_size).astype(np.int32)
        facts[self.prompt_token_ids] |= IN_PROMPT
        facts[list(self.end_token_ids)] |= ENDS_REQUEST
        biases = np.zeros(vocab_size, np.float32)
        if self.params.logit_bias:
            biases[list(self.params.logit_bias)] = np.clip(list(self.params.logit_bias.values()), -_LARGEST, _LARGEST)
        return facts, biases


class RowSettings:
    def __init__(self, num_rows: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        columns = [
            ("key", np.uint32, 2),
            ("temperature", np.float32),
            ("top_k", np.int32),
            ("top_p", np.float32),
            ("min_p", np.float32),
            ("adjusted", np.bool_),
            ("repetition_penalty", np.float32),
            ("presence_penalty", np.float32),
            ("frequency_penalty", np.float32),
            ("first_end_position", np.int32),
            ("wants_ranking", np.bool_),
            ("constrained", np.bool_),
        ]
        self._table = np.zeros(num_rows + 1, columns)  # the extra row, -1, is padding and asks for no stage
        self._table["top_p"] = 1

    def set(self, row: int, sampling: Sampling) -> None:
        params = sampling.params
        greedy = params.temperature < _GREEDY_BELOW
        constrained = params.structured_outputs is not None  # its mask then decides where it may end
        self._table[row] = (
            sampling.key,
            0 if greedy else min(params.temperature, _LARGEST),
            0 if greedy or not 0 < params.top_k < self._vocab_size else params.top_k,
            1 if greedy else max(params.top_p, _SMALLEST),
            params.min_p,
            sampling.adjusted,
            min(max(params.repetition_penalty, _SMALLEST), _LARGEST),
            params.presence_penalty,
            params.frequency_penalty,
            0 if constrained else min(sampling.num_prompt_tokens + params.min_tokens, 2**31 - 1),
            bool(params.logprobs),
            constrained,
        )

    def gather(self, rows: Any, positions: Any) -> SamplerInputs:
        """`positions` are those of the tokens to be drawn."""
        chosen = self._table.take(rows)
        columns = {name: chosen[name] for name in chosen.dtype.names or ()}
        return SamplerInputs(row=rows, position=positions, **columns)

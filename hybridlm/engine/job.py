"""What the loop runs: a job is a prompt with one or more strands, and a strand is one sequence of the scheduler."""

from collections.abc import Sequence as Many
from typing import Any

import numpy as np

from hybridlm.inputs import TokenizedPrompt
from hybridlm.outputs import FinishReason
from hybridlm.scheduler import Sequence
from hybridlm.scheduler.image_layout import cache_keys


class Job:
    strands: Many["Strand"]
    num_unfinished: int

    def __init__(self, request_id: str, prompt: TokenizedPrompt, *, share_prefixes: bool) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self.has_results = False
        self._private = not share_prefixes
        self._cache_keys = cache_keys(prompt.token_ids, prompt.images)
        self._key_array = np.array(self._cache_keys, np.int64)
        self._computed = np.zeros(len(prompt.token_ids), bool)

    @property
    def finished(self) -> bool:
        return not self.num_unfinished

    @property
    def num_cached_tokens(self) -> int:
        """0 until the first result is there: before that, a token that was not computed may still be."""
        return len(self._computed) - int(np.count_nonzero(self._computed)) if self.has_results else 0

    def new_sequence(self, more_tokens: Many[int] = (), **settings: Any) -> Sequence:
        """For the prompt, and any tokens that follow it."""
        prompt = self.prompt
        return Sequence(
            tokens=[*self._cache_keys, *more_tokens] if more_tokens else self._cache_keys,
            prompt_keys=self._key_array,
            computed=self._computed,
            checkpoints=prompt.checkpoints,
            boundary=prompt.boundary,
            cache_salt=prompt.cache_salt,
            private=self._private,
            images=prompt.images,
            **settings,
        )


class Strand:
    job: Any
    """Set only while the loop has it. The cycle would hold the prompt and its images until a full collection."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.finish_reason: FinishReason | None = None

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.job.num_unfinished -= 1

    def release(self) -> None:
        """The scheduler has let go of the sequence."""

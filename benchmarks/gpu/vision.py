"""The time that a photo takes, from its pixels to the first token, after a check of the answer against XLA."""

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.common import random_tokens
from benchmarks.gpu.answers import answer, largest_difference
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row
from benchmarks.timing import seconds
from hybridlm import LLM
from hybridlm.inputs import Prompt
from hybridlm.inputs.images import ImageSettings


def measure(bench: Bench, engines: Engines, height: int, width: int) -> Iterator[Row]:
    """The tower is whole and the decoder short, so the time is nearly all the tower's and the host's."""
    llm, prompt = engines.short, photo_prompt(engines.short, height, width)
    results = answer(llm, [prompt], 1)
    difference = largest_difference("The Pallas kernels and XLA", results, answer(engines.short_xla, [prompt], 1))

    def first_token_seconds(seed: int) -> float:
        llm.reset_prefix_cache()
        return seconds(partial(answer, llm, [photo_prompt(llm, height, width, seed)], 1))

    ms = 1000 * statistics.median(first_token_seconds(1 + index) for index in range(bench.rounds))
    tokens = len(results[0].prompt_token_ids)
    note = f"{tokens} tokens through the whole tower and the decoder's first layers, within {difference:.3f} of XLA"
    name = f"A photo of {width} x {height}, {engines.shape}, time to a token"
    yield Row(name, ms, "ms", None, None, note, {"tokens": tokens, "difference": difference}, lower_is_better=True)


def photo_prompt(llm: LLM, height: int, width: int, seed: int = 0) -> Prompt:
    """Noise. Another seed gives a photo that no cache holds."""
    settings = llm.model_info.images
    assert isinstance(settings, ImageSettings)
    rows, columns = settings.grid(height, width)
    image = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    ids = [*random_tokens(2), *[settings.token_id] * (rows * columns), *random_tokens(1)]
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": [image]}}

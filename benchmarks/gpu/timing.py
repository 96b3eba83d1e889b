"""Time work on a device that runs behind the host."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.gpu.bench import Bench

type Launch = Callable[[], Any]
"""Starts some work, and returns arrays that are ready when it is done."""


def seconds_per_launch(bench: Bench, *launches: Launch) -> list[float]:
    """For each, the median over samples of many launches and one wait. They take turns, so that drift meets all."""
    for launch in launches:
        _sample(launch, 1)  # compiles
    counts = [max(1, math.ceil(bench.sample_seconds / _sample(launch, 3))) for launch in launches]
    rounds = [list(map(_sample, launches, counts)) for _ in range(bench.samples)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _sample(launch: Launch, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        launch()
    jax.block_until_ready(launch())
    return (time.perf_counter() - start) / count

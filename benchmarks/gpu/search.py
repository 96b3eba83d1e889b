"""Look for faster tiles one field at a time. All combinations of a scan's fields would be thousands of compilations."""

import math
from collections.abc import Callable
from typing import Any

from pallas_kernels.tiles import CHOICES, Tiles

# A smaller gain may be noise, and would make the table differ from run to run.
_LEAST_GAIN = 0.02


def search(start: Tiles, seconds: Callable[[Tiles], float], max_candidates: int) -> Tiles | None:
    """The best found, or None if none worked. `seconds` is infinite for tiles that do not, and is asked once for each.

    It ends when no change to one field gains, or after `max_candidates`.
    """
    best, times = start, {start: seconds(start)}
    while True:
        before = best
        for field in start._fields:
            for value in CHOICES[field]:
                change: dict[str, Any] = {field: value}
                candidate = best._replace(**change)
                if candidate not in times and len(times) < max_candidates:
                    times[candidate] = seconds(candidate)
                if times.get(candidate, math.inf) < (1 - _LEAST_GAIN) * times[best]:
                    best = candidate
        if best == before:
            return best if math.isfinite(times[best]) else None

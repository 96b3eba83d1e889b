"""Totals of the work that was planned."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    steps: int = 0
    prefill_tokens: int = 0
    images_encoded: int = 0
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0
    host_loads: int = 0
    reuse_lost_tokens: int = 0
    preemptions: int = 0
    snapshots_skipped: int = 0

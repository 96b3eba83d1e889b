"""The tokens that a GPU's prefill steps are padded with, counted on seeded workloads. No model runs."""

import math
import random
from collections import Counter, deque

import numpy as np
import pytest

from hybridlm.runner.buckets import Buckets, round_up
from hybridlm.scheduler import Limits, Query, Scheduler, Sequence

# Requests, the ranges of their prompts' and answers' lengths, seats, and the steps between two arrivals.
WORKLOADS = {
    "documents": (300, (200, 4000), (20, 200), 256, 0),
    "chat": (600, (50, 600), (100, 500), 256, 0),
    "short prompts": (600, (30, 200), (100, 600), 256, 0),
    "few seats": (100, (50, 1500), (50, 300), 16, 0),
    "one-token answers": (2000, (5, 40), (1, 1), 256, 0),
    "a steady trickle": (100, (50, 2000), (50, 300), 256, 8),
}


def gpu_limits(seats=256):
    return Limits(8192, seats, 8192, 1_000_000, 64)


def gpu_buckets(seats=256):
    return Buckets.fit(gpu_limits(seats), 4_000_000_000, on_gpu=True)


def count_tokens(buckets, requests, prompts, answers, seats, interval):
    """Of the steps that prefill: all of them, and those that leave a sequence queued."""
    rng, scheduler, counts = random.Random(0), Scheduler(gpu_limits(seats)), Counter()
    arrivals, num_open, step = deque(range(requests)), 0, 0
    while arrivals or num_open:
        while arrivals and arrivals[0] * interval <= step:
            prompt = [arrivals.popleft()] * rng.randint(*prompts)
            scheduler.add(Sequence(prompt, len(prompt) + rng.randint(*answers), np.zeros(len(prompt), bool)))
            num_open += 1
        plan, step = scheduler.schedule(buckets.trim), step + 1
        if plan.trees:
            tokens = len(plan.decodes) + sum(len(segment.tokens) for segment in plan.segments)
            for kind in ["all", "queued"][: 1 + (num_open > scheduler.num_running)]:
                counts[kind, "tokens"] += tokens
                counts[kind, "padding"] += round_up(tokens, buckets.tokens) - tokens
        for seat in plan.sampled:
            scheduler.accept(seat, 0)
            if len(seat.sequence.tokens) == seat.sequence.max_length:
                scheduler.remove(seat.sequence)
                num_open -= 1
    return counts | Counter(steps=step)


@pytest.mark.parametrize("name", WORKLOADS)
def test_padding_is_under_8_percent(name):
    *_, seats, interval = workload = WORKLOADS[name]
    counts = count_tokens(gpu_buckets(seats), *workload)
    for kind in ["all"] if interval else ["all", "queued"]:
        assert counts[kind, "padding"] < 0.08 * counts[kind, "tokens"]


def test_branches_that_hold_every_seat_are_scored_in_one_step():
    limits = Limits(8192, 12, 512, 100_000, 10)
    scheduler, buckets = Scheduler(limits), Buckets.fit(limits, 800_000_000, on_gpu=False)
    for number in range(24):
        scheduler.add(Sequence([number] * 3, 4, np.zeros(3, bool), queries=[Query({0: math.nan})], draws=False))
    assert len(scheduler.schedule(buckets.trim).scored) == 12


def lone_steps(buckets, tokens):
    steps = []
    while tokens:
        steps.append(round_up(taken := buckets.trim(tokens), buckets.tokens))
        tokens -= taken
    return steps


def test_a_lone_prompt_is_split_only_where_that_is_quicker():
    buckets = gpu_buckets()
    assert all(len(lone_steps(buckets, tokens)) == 1 for tokens in range(1, 1025))
    assert lone_steps(buckets, 5000) == [4096, 1024]
    plans = {tokens: lone_steps(buckets, tokens) for tokens in range(1, 8193)}
    for tokens, steps in plans.items():
        assert sum(steps) + 256 * (len(steps) - 1) <= round_up(tokens, buckets.tokens)
    assert sum(map(sum, plans.values())) < 1.08 * sum(plans)


def test_a_prompt_does_not_creep_along_beside_a_full_batch_unless_others_are_queued():
    assert gpu_buckets().trim(255 + 70, decodes=255) == 255 + 70
    assert gpu_buckets().trim(255 + 70, decodes=255, queued=1) == 256


def test_a_trimmed_step_always_has_room_for_prompt_tokens():
    buckets = gpu_buckets()
    for decodes in (0, 63, 64, 128, 255):
        assert all(decodes < buckets.trim(decodes + ready, decodes, 1) <= decodes + ready for ready in range(1, 900))

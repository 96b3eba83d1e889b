"""Images in random schedules. The stand-in device reads their tokens from the embedding pool, as the real one does."""

import random

import numpy as np
import pytest

from hybridlm.inputs.images import ImageSpan, PreparedImage
from hybridlm.scheduler.image_layout import cache_keys, rotary_positions
from tests.scheduler.simulation import POISON, Simulation


def image(rows, columns, seed=0):
    return PreparedImage.of(rows, columns, np.array([seed], np.uint8))


def add(sim, items, **options):
    """`items` are token ids and images."""
    token_ids, spans = [], []
    for item in items:
        if isinstance(item, PreparedImage):
            spans.append(ImageSpan(len(token_ids), item))
        token_ids += [0] * item.num_tokens if isinstance(item, PreparedImage) else [item]
    return sim.add(cache_keys(token_ids, spans), images=tuple(spans), **options)


def run_schedule(seed):
    rng = random.Random(seed)
    sim = Simulation(
        seqs=rng.choice([1, 3, 9]),
        budget=rng.choice([1, 7, 200]),
        pages=rng.choice([130, 1000]),
        snapshots=rng.choice([0, 1, 30]),
        boundaries=rng.random() < 0.7,
        interval=rng.choice([0, 7, 40]),
        host=rng.choice([0, 70, 10_000]),
        embeddings=rng.choice([80, 300]),
    )
    images = [image(rng.randint(1, 4), rng.randint(1, 5), index) for index in range(12)]
    history = [[]]
    for _ in range(80):
        action = rng.random()
        if action < 0.25:
            for _ in range(rng.choice([1, 4]) if len(sim.open) < 10 else 0):
                items = rng.choice(history)[: rng.randint(0, 4)]
                items += [rng.choice([1, 2, *images[: rng.choice([2, 12])]]) for _ in range(rng.randint(1, 3))]
                history.append(items := items[:4])
                add(
                    sim,
                    [*items, POISON] if rng.random() < 0.03 else items,
                    max_tokens=rng.randint(1, 40),
                    cache_salt=rng.choice([None, None, None, "tenant"]),
                    private=rng.random() < 0.05,
                )
        elif action < 0.3 and sim.open:
            sim.abort(rng.choice(list(sim.open)))
        elif action > 0.98:
            sim.scheduler.reset_prefix_cache()
        else:
            sim.step()
        sim.check_accounts()
    sim.drain()
    sim.assert_nothing_is_held()
    return sim


@pytest.mark.parametrize("first_seed", [0, pytest.param(25, marks=pytest.mark.slow)])
def test_random_schedules(first_seed):
    simulations = [run_schedule(seed) for seed in range(first_seed, first_seed + 25)]
    for counter in ("images_encoded", "preemptions", "host_loads", "device_hit_tokens", "reuse_lost_tokens"):
        assert any(getattr(sim.counters, counter) for sim in simulations), f"no schedule reached {counter}"


def test_a_full_embedding_pool_lets_text_pass_but_no_later_image():
    sim = Simulation(budget=8, embeddings=100)
    first, large = add(sim, [1, image(6, 10)]), add(sim, [2, image(10, 10)])
    small, text = add(sim, [3, image(1, 2)]), add(sim, [4, 5])
    sim.drain()
    assert sim.finished == [text, first, large, small]
    assert sim.counters.images_encoded == 3


def test_a_cached_image_takes_no_room_in_the_embedding_pool():
    sim = Simulation(budget=8, embeddings=100, boundaries=True)
    add(sim, [image(10, 10), 1])
    sim.drain()
    busy, hit = add(sim, [image(10, 10, seed=1), 1]), add(sim, [image(10, 10), 2])
    sim.drain()
    assert sim.finished[1:] == [hit, busy]
    assert sim.counters.images_encoded == 2


def test_embeddings_go_oldest_first():
    sim = Simulation(embeddings=12)
    counts = []
    for opening, seed in enumerate([0, 1, 0, 2, 0, 1]):
        add(sim, [opening, image(2, 3, seed)])
        sim.drain()
        counts.append(sim.counters.images_encoded)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_rotary_positions_from_any_start():
    spans = [ImageSpan(1, image(2, 3)), ImageSpan(8, image(2, 1))]
    wide = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]]
    expected = [[0] * 3, *wide, [4] * 3, [5, 5, 5], [5, 6, 5], [7] * 3, [8] * 3]
    for end in range(len(expected) + 1):
        for start in range(end):
            assert rotary_positions(spans, start, end).tolist() == expected[start:end]

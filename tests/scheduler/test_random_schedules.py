"""Whatever happens in whatever order, every token is right and every page and slot is accounted for."""

import random

import pytest

from tests.scheduler.simulation import POISON, Simulation


def random_prompt(rng, history, longest):
    """Mostly a variation on an earlier prompt, from few distinct tokens, so that prefixes meet in every way."""
    base = rng.choice(history) if history and rng.random() < 0.85 else []
    prompt = base[: rng.choice([len(base), rng.randint(0, len(base))])]
    prompt = (prompt + [rng.randrange(7) for _ in range(rng.choice([0, 1, 2, 5, 40]))])[:longest] or [3]
    history.append(prompt)
    if rng.random() < 0.04:
        prompt = list(prompt)
        prompt[rng.randrange(len(prompt))] = POISON
    return prompt


@pytest.mark.parametrize("seed", range(150))
def test_random_schedule(seed):
    rng = random.Random(seed)
    pages = rng.choice([60, 130, 1000])
    sim = Simulation(
        seqs=rng.choice([1, 2, 4, 9]),
        budget=rng.choice([1, 3, 16, 200]),
        pages=pages,
        snapshots=rng.choice([0, 1, 3, 30]),
    )
    history = []
    for _ in range(120):
        action = rng.random()
        if action < 0.2:
            for _ in range(rng.choice([1, 1, 5]) if len(sim.open) < 20 else 0):
                prompt = random_prompt(rng, history, min(pages - 5, 100))
                sim.add(
                    prompt,
                    max_tokens=rng.randint(1, min(40, pages - len(prompt))),
                    checkpoints=tuple(sorted({rng.randint(1, len(prompt)) for _ in range(rng.choice([0, 0, 1, 6]))})),
                    cache_salt=rng.choice([None, None, None, "tenant"]),
                    has_siblings=rng.random() < 0.1,
                    private=rng.random() < 0.05,
                )
        elif action < 0.3 and sim.open:
            sim.abort(rng.choice(list(sim.open)))
        elif action < 0.31:
            sim.scheduler.reset_prefix_cache()
        else:
            sim.step()
        sim.check_books()
    sim.drain()
    assert sim.finished
    sim.assert_nothing_is_held()

"""Which queries attend together. The simulation checks in every step that a group's members have its pages."""

import random

import pytest

from tests.scheduler.simulation import Simulation


def text(seed, length):
    return random.Random(seed).choices(range(50), k=length)


def reads(plan):
    """Pages that attention reads for the decodes, with a group's read once."""
    alone = sum(decode.position + 1 for decode in plan.decodes)
    return alone - sum((len(group.queries) - 1) * (group.stop - group.first) for group in plan.groups)


def shapes(plan):
    return sorted((group.first, group.stop, len(group.queries)) for group in plan.groups)


def step_until_all_decode(simulation):
    while len((plan := simulation.step()).decodes) < len(simulation.open):
        pass
    return plan


@pytest.mark.parametrize("stateless", [False, True])
def test_a_system_prompt_and_its_documents_are_read_once_as_rows_join_and_leave(stateless):
    simulation = Simulation(seqs=12, stateless=stateless, interval=48)

    def ask(document, question):
        prompt = [*text(0, 200), 50 + document, *text(1 + document, 299), 60 + question, 1, 2]
        return simulation.add(prompt, max_tokens=40)

    first, second = ([ask(document, question) for question in range(3)] for document in range(2))
    simulation.add([70, *text(9, 300)], max_tokens=40)
    plan = step_until_all_decode(simulation)
    assert shapes(plan) == [(0, 200, 6), (200, 500, 3), (200, 500, 3)]
    pages = {page for decode in plan.decodes for page in simulation.device.table[decode.row]}
    assert reads(plan) == len(pages)

    ask(0, 3)
    ask(2, 0)
    assert shapes(step_until_all_decode(simulation)) == [(0, 200, 8), (200, 500, 3), (200, 500, 4)]
    for sequence in (first[0], *second[:2]):
        simulation.abort(sequence)
    assert shapes(simulation.step()) == [(0, 200, 5), (200, 500, 3)]
    simulation.drain()


def test_rows_with_other_pages_for_the_same_tokens_are_no_group():
    simulation = Simulation()
    for options in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"private": True}, {}):
        simulation.add(text(0, 400), max_tokens=20, **options)
    assert step_until_all_decode(simulation).groups == []


def test_a_row_that_changes_hands_between_two_steps_leaves_its_group():
    simulation = Simulation(seqs=3)
    *_, last = (simulation.add([*text(0, 300), 60 + n, 1], max_tokens=20) for n in range(3))
    assert shapes(step_until_all_decode(simulation)) == [(0, 300, 3)]
    simulation.abort(last)
    simulation.add([70, 1, 2], max_tokens=20)
    assert shapes(step_until_all_decode(simulation)) == [(0, 300, 2)]


def test_short_suffixes_join_the_decodes_of_their_prefix_and_a_long_one_does_not():
    simulation = Simulation()
    simulation.add([*text(0, 300), 60, 1], max_tokens=20, checkpoints=(300,))
    step_until_all_decode(simulation)
    for question, length in enumerate((5, 9, 100)):
        simulation.add([*text(0, 300), 61 + question, *text(question, length - 1)])
    assert shapes(simulation.step()) == [(0, 300, 1 + 5 + 9)]


def test_more_levels_than_the_tables_hold_are_joined():
    """Each prompt goes 64 tokens further along one text, which would take 135 members. There is room for 64."""
    simulation = Simulation(seqs=16, budget=2048)
    for steps in range(1, 17):
        simulation.add([*text(0, 64 * steps), 60, 1], max_tokens=30)
    plan = step_until_all_decode(simulation)
    assert reads(plan) < sum(decode.position for decode in plan.decodes) / 4


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_right_through_preemption_and_published_answers(seed):
    rng = random.Random(seed)
    simulation = Simulation(seqs=6, budget=96, pages=520, snapshots=4, interval=16, boundaries=True, host=600 * seed)
    grouped = 0
    for _ in range(200):
        if len(simulation.open) < 8 and rng.random() < 0.4:
            prompt = [*text(0, 100), *text(rng.randint(1, 2), 140), *text(rng.randint(3, 5), rng.randint(1, 9))]
            simulation.add(prompt, max_tokens=rng.randint(20, 70))
        elif simulation.open and rng.random() < 0.03:
            simulation.abort(rng.choice(list(simulation.open)))
        grouped += len(simulation.step().groups) > 1
    assert grouped > 20 and simulation.counters.preemptions

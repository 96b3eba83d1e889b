"""Requests that attend to their shared prefixes together answer as each does alone."""

import pytest

from tests.engine.support import DENSE, Oracle, assert_nothing_is_held, drain, fill_pools_with_nan, greedy, prompt
from tests.grid import grid
from tests.prompts import tokens

SYSTEM, DOCUMENT = 100, 150


def question(document, number):
    return prompt([*tokens(SYSTEM, 1), *tokens(DOCUMENT, 2 + document), *tokens(2 + number, 10 + number)])


@pytest.mark.parametrize(
    ("backend", "family", "devices"),
    grid(quick=[("xla", DENSE, 1), ("pallas", DENSE, 1)], full=[("xla", "qwen3_next", 2), ("pallas", "llama", 2)]),
)
def test_two_levels_are_shared_while_rows_join_leave_and_are_preempted(
    make_llm, shared_engine, oracle, monkeypatch, backend, family, devices
):
    if family != DENSE:
        oracle = Oracle(shared_engine("xla", "float32", family, enable_prefix_caching=False))
    llm = make_llm(backend, family=family, devices=devices, max_model_len=560, kv_cache_tokens=560)
    fill_pools_with_nan(llm)
    runner, plans = llm._core.runner, []
    dispatch = runner.dispatch
    monkeypatch.setattr(runner, "dispatch", lambda plan, *rest: plans.append(plan) or dispatch(plan, *rest))

    for number in range(6):
        llm.engine.add_request(str(number), question(number % 2, number), greedy(30))
    for _ in range(6):
        llm.engine.step()
    llm.engine.abort_request("0")
    llm.engine.add_request("late", question(0, 6), greedy(20))
    results = drain(llm)
    results.pop("0", None)

    oracle.assert_right(list(results.values()))
    assert len(results) == 6 and llm.stats().preemptions
    levels = [(0, SYSTEM), *[(SYSTEM, SYSTEM + DOCUMENT)] * 2]
    two_levels = [plan for plan in plans if [(group.first, group.stop) for group in plan.groups] == levels]
    assert {bool(plan.trees) for plan in two_levels} == {False, True}
    assert_nothing_is_held(llm)

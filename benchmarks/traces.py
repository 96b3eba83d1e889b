"""Replays seeded traffic through the real scheduler and cache, and reports prefilled over distinct tokens.

A token is distinct if no earlier prompt or answer has it after the same prefix, so no exact engine gets below 1.
"""

import random
from argparse import ArgumentParser
from collections.abc import Sequence as Strings
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.baselines import Grid, LeastRecentlyUsed, OurPlaces
from benchmarks.common import write_report
from benchmarks.workloads import WORKLOADS, Session, sessions
from hybridlm.cache.host_tier import HostBudget
from hybridlm.cache.radix_tree import Forest, TreeNode
from hybridlm.options import Options
from hybridlm.scheduler import Limits, Scheduler, Seat, Sequence

_PAGE_BYTES, _SLOT_BYTES = 32 << 10, 51_511_296  # Qwen3.5-4B's
_GRID = 528  # vLLM's block size for that model
_HOST_STATES_PER_SESSION = 4
_SESSIONS_PER_PLACE = 3


def compare(workload: str, *, open_sessions: int = 64, seed: int = 0, interval: int | None = None) -> dict[str, float]:
    """Prefilled over distinct tokens under each policy. Pages are ample throughout."""
    traffic = sessions(workload, _SESSIONS_PER_PLACE * open_sessions, seed)
    ample = Limits(
        max_model_len=1 << 17,
        max_num_seqs=8,
        max_num_batched_tokens=8192,
        kv_cache_tokens=1 << 24,
        num_snapshot_slots=1 << 16,
        reserves_boundaries=True,
        snapshot_interval=Options.mamba_state_cache_interval if interval is None else interval,
    )
    tight = replace(ample, num_snapshot_slots=open_sessions // 4)
    host = HostBudget(_HOST_STATES_PER_SESSION * open_sessions * _SLOT_BYTES, _PAGE_BYTES, _SLOT_BYTES)
    # One request at a time sees the states of all before it, which is the best case for a grid.
    grid = replace(ample, max_num_seqs=1, reserves_boundaries=False, snapshot_interval=_GRID)
    lru = Scheduler(tight, placement=OurPlaces)
    lru.cache.snapshots = LeastRecentlyUsed()
    schedulers = {
        "ample": Scheduler(ample),
        "quarter": Scheduler(tight),
        "quarter, LRU": lru,
        "quarter + host": Scheduler(replace(tight, host=host)),
        "ample, 528 grid": Scheduler(grid, placement=Grid),
    }
    distinct = _distinct_tokens(traffic)
    return {name: _replay(each, traffic, open_sessions, seed) / distinct for name, each in schedulers.items()}


def _replay(scheduler: Scheduler, traffic: list[Session], open_sessions: int, seed: int) -> int:
    """An eighth of the open sessions are being served at a time. The next is drawn at random from the rest."""
    rng = random.Random(seed)
    unopened = [list(session) for session in reversed(traffic)]
    idle = [unopened.pop() for _ in range(open_sessions)]
    rounds: list[tuple[Session, dict[Sequence, list[int]]]] = []
    answers: dict[Sequence, list[int]] = {}
    in_flight: list[Seat] = []
    while idle or rounds:
        while idle and len(rounds) < max(1, open_sessions // 8):
            session = idle.pop(rng.randrange(len(idle)))
            rounds.append((session, {}))
            for prompt, boundary, answer in session.pop(0):
                # As with a stop token, the scheduler does not know where the answer will end.
                sequence = Sequence(list(prompt), 1 << 17, np.zeros(len(prompt), bool), boundary=boundary)
                scheduler.add(sequence)
                answers[sequence] = rounds[-1][1][sequence] = answer[::-1]
        previous, in_flight = in_flight, scheduler.schedule().sampled
        for seat in previous:
            if seat.current:
                scheduler.accept(seat, answers[seat.sequence].pop())
                if not answers[seat.sequence]:
                    scheduler.remove(seat.sequence, answered=True)
        for index in reversed(range(len(rounds))):
            session, pending = rounds[index]
            if not any(pending.values()):
                del rounds[index]
                if session or unopened:
                    idle.append(session or unopened.pop())
    return scheduler.counters.prefill_tokens


def _distinct_tokens(traffic: list[Session]) -> int:
    root, total = Forest(TreeNode).root(None), 0
    leaves: set[TreeNode] = set()
    for call in (call for session in traffic for calls in session for call in calls):
        for tokens, is_prompt in ((call.prompt, True), (call.prompt + call.answer, False)):
            leaf = root.extend(np.array(tokens, np.int64))
            if not (leaf.children or leaf in leaves):  # it was added just now, and holds all the new tokens
                leaves.add(leaf)
                total += len(leaf.tokens) * is_prompt
    return total


def main(argv: Strings[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sessions", type=int, default=64, help="conversations or documents that are open at once")
    parser.add_argument("--interval", type=int, help="mamba_state_cache_interval")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(argv)

    figures: dict[str, dict[str, float]] = {}
    for workload in arguments.workloads:
        ratios = compare(workload, open_sessions=arguments.sessions, seed=arguments.seed, interval=arguments.interval)
        if not figures:
            print(f"{'':<10}" + "".join(f"{name:>17}" for name in ratios))
        print(f"{workload:<10}" + "".join(f"{ratio:>17.3f}" for ratio in ratios.values()), flush=True)
        figures[workload] = ratios
    write_report(arguments, figures)


if __name__ == "__main__":
    main()

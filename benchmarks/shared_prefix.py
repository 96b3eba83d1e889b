"""Times decode steps and short suffixes on one long prefix, against the same ungrouped and on different prefixes."""

from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any
from unittest import mock

from benchmarks.common import (
    add_common_flags,
    check_agreement,
    greedy,
    hardware,
    open_engine,
    random_tokens,
    write_report,
)
from benchmarks.timing import decode_steps, in_turns, seconds
from hybridlm import LLM

_SUFFIX_TOKENS = 8


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32, help="at most 200")
    parser.add_argument("--prefix-tokens", type=int, default=7000)
    parser.add_argument("--steps", type=int, default=8, help="decode steps that are timed in each run")
    add_common_flags(parser)
    parser.set_defaults(model="thin")
    arguments = parser.parse_args(argv)
    rows, longest = arguments.rows, arguments.prefix_tokens + _SUFFIX_TOKENS + arguments.steps + 32
    limits = {"max_num_seqs": rows, "max_model_len": longest, "kv_cache_tokens": (rows + 1) * longest}
    llm = open_engine(arguments, **limits, num_snapshot_slots=2 * rows, enforce_eager=True)

    prefixes = [[20 + row, *random_tokens(arguments.prefix_tokens - 1, seed=row)] for row in range(rows)]
    llm.generate(_questions(prefixes, seed=0), greedy(1), use_tqdm=False)
    alike, seeds = [prefixes[0]] * rows, count(1)
    ungrouped: Any = mock.patch.object(llm._core.scheduler.grouper, "groups", lambda _: [])
    together = decode_steps(llm, _questions(alike, seed=0), arguments.steps)[0]
    with ungrouped:
        check_agreement(together, decode_steps(llm, _questions(alike, seed=0), arguments.steps)[0], arguments)

    def decode(prefixes: list[list[int]]) -> float:
        return decode_steps(llm, _questions(prefixes, next(seeds)), arguments.steps)[1]

    def prefill(prefixes: list[list[int]]) -> float:
        return seconds(partial(_answer_from_cache, llm, _questions(prefixes, next(seeds))))

    print(f"{arguments.model} on {hardware()}: {rows} rows, prefixes of {arguments.prefix_tokens} tokens, in ms")
    print(f"{'':<24}{'one prefix':>12}{'ungrouped':>12}{'different':>12}")
    figures = {}
    for name, run in (("decode step", decode), (f"suffixes of {_SUFFIX_TOKENS} tokens", prefill)):
        runs = {
            "one prefix": partial(run, alike),
            "ungrouped": ungrouped(partial(run, alike)),
            "different": partial(run, prefixes),
        }
        in_turns(runs, 1)  # compiles
        figures[name] = {case: 1000 * time for case, time in in_turns(runs, arguments.repeats).items()}
        print(f"{name:<24}{''.join(f'{ms:>12.1f}' for ms in figures[name].values())}", flush=True)
    write_report(arguments, figures)


def _questions(prefixes: list[list[int]], seed: int) -> list[Any]:
    tail = random_tokens(_SUFFIX_TOKENS - 1, seed)
    return [
        {"prompt_token_ids": [*prefix, 20 + row, *tail], "checkpoint_positions": [len(prefix)]}
        for row, prefix in enumerate(prefixes)
    ]


def _answer_from_cache(llm: LLM, prompts: list[Any]) -> None:
    for result in llm.generate(prompts, greedy(1), use_tqdm=False):
        if len(result.prompt_token_ids) - result.num_cached_tokens > _SUFFIX_TOKENS:
            raise SystemExit("A prefix was not cached. Raise the engine's limits.")


if __name__ == "__main__":
    main()

"""Times the same steps in two engines. The second has ten times the pools, max_model_len and cached prefixes."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from benchmarks import common
from benchmarks.timing import decode_steps, first_token_seconds, in_turns
from hybridlm import LLM
from hybridlm.inputs import Prompt

_FACTORS = (1, 10)
_PREFIX_TOKENS = 40


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="the usual max_model_len and kv_cache_tokens")
    parser.add_argument("--prefixes", type=int, default=16, help="the usual snapshot slots, which are all filled")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    common.add_common_flags(parser)
    parser.set_defaults(repeats=9)
    arguments = parser.parse_args(argv)
    seeds = count(1)

    def new_prompt(length: int) -> Prompt:
        return {"prompt_token_ids": common.random_tokens(length, next(seeds))}

    engines, results = {}, []
    for factor in _FACTORS:
        tokens, prefixes = factor * arguments.tokens, factor * arguments.prefixes
        sizes = {"max_model_len": tokens, "kv_cache_tokens": tokens, "num_snapshot_slots": prefixes}
        llm = engines[factor] = common.open_engine(arguments, **sizes, max_num_seqs=arguments.batch, enforce_eager=True)
        llm.generate([new_prompt(_PREFIX_TOKENS) for _ in range(prefixes)], common.greedy(1), use_tqdm=False)
        same: Prompt = {"prompt_token_ids": common.random_tokens(arguments.prompt_tokens)}
        results.append(llm.generate(same, common.greedy(4), use_tqdm=False))
    common.check_agreement(results[0], results[1], arguments)

    steps: dict[str, Callable[[LLM], float]] = {
        "prefill": lambda llm: first_token_seconds(llm, new_prompt(arguments.prompt_tokens)),
        "decode": lambda llm: decode_steps(llm, [new_prompt(4) for _ in range(arguments.batch)], 8)[1],
    }
    runs = {(name, factor): partial(step, llm) for name, step in steps.items() for factor, llm in engines.items()}
    in_turns(runs, 1)  # compiles
    times = in_turns(runs, arguments.repeats)
    figures: dict[str, list[float]] = {
        "max_model_len and kv_cache_tokens": [llm.stats().kv_cache_tokens for llm in engines.values()],
        "cached prefixes": [llm.stats().snapshot_slots_used for llm in engines.values()],
        **{f"{name} step, ms": [round(1000 * times[name, factor], 2) for factor in _FACTORS] for name in steps},
    }
    print(f"{arguments.model} on {common.hardware()}, median of {arguments.repeats}")
    print(f"{'':<34}{'usual':>10}{'large':>10}{'ratio':>9}")
    for name, (usual, large) in figures.items():
        print(f"{name:<34}{usual:>10}{large:>10}{large / usual:>8.2f}x")
    common.write_report(arguments, figures)


if __name__ == "__main__":
    main()

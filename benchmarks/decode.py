"""Times whole decode steps with ReplaySSM and without, over whole flush cycles."""

import statistics
from argparse import ArgumentParser
from collections.abc import Sequence

from benchmarks.common import add_common_flags, check_agreement, hardware, open_engine, write_report
from benchmarks.timing import decode_steps
from hybridlm import LLM, RequestOutput
from hybridlm.options import Options


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    add_common_flags(parser)
    arguments = parser.parse_args(argv)
    cycle = getattr(arguments, "linear_replayssm_cache_len", Options.linear_replayssm_cache_len)
    fixed = {"max_num_seqs": max(arguments.batches), "enable_prefix_caching": False, "enforce_eager": True}
    engines = [open_engine(arguments, **fixed, enable_linear_replayssm=replay) for replay in (False, True)]

    print(f"{arguments.model} on {hardware()}, median of {arguments.repeats} cycles of {cycle} steps")
    print(f"{'batch':>6}{'plain, ms':>12}{'replay, ms':>12}{'speed-up':>10}")
    figures = {}
    for batch in arguments.batches:
        expected, replayed = (_decode(llm, batch, cycle)[0] for llm in engines)
        check_agreement(expected, replayed, arguments)
        # In turns, so that a change in the machine's load meets both.
        times = [[_decode(llm, batch, cycle)[1] for llm in engines] for _ in range(arguments.repeats)]
        plain, replay = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"{batch:>6}{plain:>12.1f}{replay:>12.1f}{plain / replay:>9.2f}x", flush=True)
        figures[str(batch)] = {"plain_ms": plain, "replay_ms": replay}
    write_report(arguments, figures)


def _decode(llm: LLM, batch: int, steps: int) -> tuple[list[RequestOutput], float]:
    return decode_steps(llm, [{"prompt_token_ids": [20 + index % 200, 21]} for index in range(batch)], steps)


if __name__ == "__main__":
    main()

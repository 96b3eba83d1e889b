"""Times many questions on a few listings, with sharing and without, in one engine.

The prompts are random token ids and carry no markers. Without sharing, each has a cache salt of its own.
"""

import statistics
from argparse import ArgumentParser
from collections.abc import Sequence

import numpy as np

from benchmarks.common import TOKEN_IDS, add_common_flags, check_agreement, hardware, open_engine, write_report
from hybridlm import SamplingParams
from serving.demo import measure_cold


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--listings", type=int, default=2)
    parser.add_argument("--listing-tokens", type=int, default=400)
    parser.add_argument("--questions", type=int, default=8, help="on each listing")
    parser.add_argument("--question-tokens", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=8)
    add_common_flags(parser)
    arguments = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    shared = [
        {"prompt_token_ids": listing + question}
        for listing in rng.integers(*TOKEN_IDS, (arguments.listings, arguments.listing_tokens)).tolist()
        for question in rng.integers(*TOKEN_IDS, (arguments.questions, arguments.question_tokens)).tolist()
    ]
    apart = [{**prompt, "cache_salt": str(index)} for index, prompt in enumerate(shared)]
    params = SamplingParams(temperature=0, max_tokens=arguments.new_tokens, ignore_eos=True, logprobs=0)
    llm = open_engine(arguments)
    check_agreement(measure_cold(llm, shared, params).results, measure_cold(llm, apart, params).results, arguments)

    # In turns, so that a change in the machine's load meets both.
    rounds = [[measure_cold(llm, prompts, params) for prompts in (shared, apart)] for _ in range(arguments.repeats)]
    figures = {
        name: {"prefill_tokens": runs[0].prefill_tokens, "seconds": statistics.median(run.seconds for run in runs)}
        for name, runs in zip(("with sharing", "without sharing"), zip(*rounds, strict=True), strict=True)
    }
    print(f"{arguments.model} on {hardware()}, median of {arguments.repeats}")
    print(f"{'':<18}{'prefill tokens':>16}{'seconds':>10}")
    for name, row in figures.items():
        print(f"{name:<18}{row['prefill_tokens']:>16}{row['seconds']:>10.2f}")
    tokens, seconds = (figures["without sharing"][key] / value for key, value in figures["with sharing"].items())
    print(f"{'ratio':<18}{tokens:>15.2f}x{seconds:>9.2f}x")
    write_report(arguments, figures)


if __name__ == "__main__":
    main()

"""The time of a prefill step by its size, which the buckets and the default max_num_batched_tokens are set from."""

from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks import common
from benchmarks.timing import cold_prefill_seconds, in_turns
from hybridlm.inputs import Prompt


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 64, 128, 256, 512, 1024], help="in tokens")
    common.add_common_flags(parser)
    parser.set_defaults(repeats=5)
    arguments = parser.parse_args(argv)
    sizes = sorted(set(arguments.sizes))
    if len(sizes) < 2 or sizes[0] < 4:
        parser.error("--sizes takes two or more different sizes, of at least 4")
    llm = common.open_engine(arguments, max_num_batched_tokens=sizes[-1], enforce_eager=True)
    common.check_decode(llm, common.random_tokens(sizes[0] - 3), arguments)

    prompts: dict[int, Prompt] = {size: {"prompt_token_ids": common.random_tokens(size)} for size in sizes}
    runs = {size: partial(cold_prefill_seconds, llm, prompt) for size, prompt in prompts.items()}
    in_turns(runs, 1)  # compiles
    times = {size: 1000 * seconds for size, seconds in in_turns(runs, arguments.repeats).items()}
    # Weighted, so that the fit errs by the same share at every size.
    per_token, per_step = np.polyfit(sizes, list(times.values()), 1, w=[1 / ms for ms in times.values()]).tolist()
    print(f"{arguments.model} on {common.hardware()}, median of {arguments.repeats}")
    print(f"{'tokens':>7}{'ms':>10}{'ms a token':>12}")
    for size, ms in times.items():
        print(f"{size:>7}{ms:>10.1f}{ms / size:>12.2f}")
    print(f"Fitted: {per_token:.2f} ms a token and {per_step:.0f} ms a step, as for {per_step / per_token:.0f} tokens.")
    common.write_report(arguments, {"ms": times, "ms_per_token": per_token, "ms_per_step": per_step})


if __name__ == "__main__":
    main()

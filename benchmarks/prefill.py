"""What checkpoints add to a cold prefill, and what a token costs in a long prompt against a short one."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.timing import cold_prefill_seconds, in_turns
from benchmarks.work import attention_operations, open_dense, prefill_operations
from hybridlm import LLM
from hybridlm.inputs import Prompt
from hybridlm.models.decoder import Decoder

_MEASURES = ("checkpoints", "length")


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=int, default=1024, help="tokens")
    parser.add_argument("--long", type=int, default=8192, help="tokens")
    parser.add_argument("--every", type=int, default=256, help="tokens between checkpoints")
    parser.add_argument("--pairs", type=int, default=41, help="of runs with two checkpoints and with none")
    parser.add_argument("--measures", nargs="+", choices=_MEASURES, default=_MEASURES)
    common.add_common_flags(parser)
    arguments = parser.parse_args(argv)
    # No snapshot but those that are asked for.
    llm, model = open_dense(
        arguments, max_model_len=arguments.long + 8, mamba_state_cache_interval=0, mamba_save_last_snapshot=False
    )
    print(f"{arguments.model} on {common.hardware()}")
    figures = {}
    if "checkpoints" in arguments.measures:
        figures["checkpoints"] = _checkpoints(llm, arguments)
    if "length" in arguments.measures:
        figures["length"] = _length(llm, model, arguments)
    common.write_report(arguments, figures)


def _checkpoints(llm: LLM, arguments: Namespace) -> dict[str, Any]:
    """They lie off the scan's chunks and the steps' ends, so that each cuts a chunk in two."""
    tokens = common.random_tokens(2 * arguments.every)
    positions = list(range(arguments.every // 3, len(tokens), arguments.every))
    prompts: dict[str, Prompt] = {
        "plain": {"prompt_token_ids": tokens},
        "marked": {"prompt_token_ids": tokens, "checkpoint_positions": positions},
    }
    results = []
    for prompt in prompts.values():
        llm.reset_prefix_cache()
        results.append(llm.generate(prompt, common.greedy(1), use_tqdm=False))
    common.check_agreement(results[0], results[1], arguments)
    if llm.stats().snapshots_skipped:
        raise SystemExit(f"Not all {len(positions)} checkpoints got a slot. Raise --num-snapshot-slots.")

    # The difference is small beside the machine's drift, so each run is compared with its neighbour, in both orders.
    pairs = [
        {name: cold_prefill_seconds(llm, prompts[name]) for name in sorted(prompts, reverse=index % 2 == 1)}
        for index in range(arguments.pairs)
    ]
    low, added, high = np.percentile([pair["marked"] / pair["plain"] - 1 for pair in pairs], [25, 50, 75]).tolist()
    print(f"\n{len(pairs)} pairs\n{'tokens':>7}{'checkpoints':>13}{'added, median':>15}{'quartiles':>17}")
    print(f"{len(tokens):>7}{len(positions):>13}{added:>15.1%}{low:>9.1%}{high:>8.1%}", flush=True)
    return {"count": len(positions), "seconds": pairs, "added": added, "quartiles": [low, high]}


def _length(llm: LLM, model: Decoder, arguments: Namespace) -> dict[str, Any]:
    """Attention's own growth is that of its operations, priced as those of the other matrix products."""
    lengths = short, long = arguments.short, arguments.long
    common.check_decode(llm, common.random_tokens(long - 3), arguments)
    prompts: dict[int, Prompt] = {length: {"prompt_token_ids": common.random_tokens(length)} for length in lengths}
    times = in_turns({n: partial(cold_prefill_seconds, llm, prompts[n]) for n in lengths}, arguments.repeats)
    operations = {n: prefill_operations(model, n) + attention_operations(model, n) for n in lengths}
    excess = (times[long] / times[short]) / (operations[long] / operations[short]) - 1
    print(f"\nmedian of {arguments.repeats}\n{'tokens':>7}{'ms a token':>12}{'GFLOP a token':>15}{'excess':>9}")
    rows = {n: {"ms_per_token": 1000 * times[n] / n, "gflop_per_token": operations[n] / n / 1e9} for n in lengths}
    for length, row in rows.items():
        last = f"{excess:>9.1%}" if length == long else ""
        print(f"{length:>7}{row['ms_per_token']:>12.2f}{row['gflop_per_token']:>15.3f}{last}")
    return {"tokens": rows, "excess": excess}


if __name__ == "__main__":
    main()

"""What checkpoints add to a cold prefill, and what a token costs in a long prompt against a short one."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks import common
from benchmarks.timing import cold_prefill_seconds, in_turns
from benchmarks.work import attention_operations, open_dense, prefill_operations
from hybridlm import LLM
from hybridlm.inputs import Prompt
from hybridlm.models.decoder import Decoder


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=int, default=1024, help="tokens")
    parser.add_argument("--long", type=int, default=8192, help="tokens")
    parser.add_argument("--every", type=int, default=256, help="tokens between checkpoints, in the short prompt")
    common.add_common_flags(parser)
    arguments = parser.parse_args(argv)
    # No snapshot but those that are asked for.
    llm, model = open_dense(
        arguments, max_model_len=arguments.long + 8, mamba_state_cache_interval=0, mamba_save_last_snapshot=False
    )
    print(f"{arguments.model} on {common.hardware()}")
    figures = {"checkpoints": _checkpoints(llm, arguments), "length": _length(llm, model, arguments)}
    common.write_report(arguments, figures)


def _checkpoints(llm: LLM, arguments: Namespace) -> dict[str, Any]:
    """They lie off the scan's chunks and the steps' ends, so that each cuts a chunk in two."""
    tokens = common.random_tokens(arguments.short)
    positions = list(range(arguments.every // 3, arguments.short, arguments.every))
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

    repeats = 3 * arguments.repeats  # the difference is small beside the noise
    times = in_turns({name: partial(cold_prefill_seconds, llm, prompt) for name, prompt in prompts.items()}, repeats)
    added = times["marked"] / times["plain"] - 1
    print(f"\n{arguments.short} tokens, median of {repeats}\n{'checkpoints':>11}{'seconds':>10}{'added':>9}")
    print(f"{0:>11}{times['plain']:>10.3f}\n{len(positions):>11}{times['marked']:>10.3f}{added:>9.1%}", flush=True)
    return {"count": len(positions), "seconds": times, "added": added}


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

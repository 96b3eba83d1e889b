"""Sweeps tile sizes on an NVIDIA GPU, and writes the fastest that give the right output into the tile table."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.common import write_report
from benchmarks.gpu.bench import add_toy_flag, open_bench
from benchmarks.gpu.search import search
from benchmarks.gpu.trial import Trial
from benchmarks.gpu.worker import Rejected, Worker
from pallas_kernels import tiles
from pallas_kernels.tiles import Entry, Tiles

_TOY_TABLE = Path("build/toy-tiles.json")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    bench, gpu = open_bench(toy=arguments.toy), tiles.target_device_kind()
    table = Path(arguments.table)
    try:
        entries = {entry.key: entry for entry in tiles.read_table(table if table.exists() else tiles.SHIPPED_TABLE)}
    except ValueError as error:
        raise SystemExit(str(error)) from None
    for path in (table, arguments.json):
        path.parent.mkdir(parents=True, exist_ok=True)

    figures: dict[str, list[dict[str, Any]]] = {}
    failures = []
    for dtype, operation in product(arguments.dtypes, arguments.operations):
        name = f"{operation} in {dtype}"
        start = tiles.find(entries.values(), gpu, dtype, operation).tiles
        print(f"{name} on {gpu}: {', '.join(start._fields)}", flush=True)
        with closing(Worker(partial(Trial, bench, operation, dtype), arguments.timeout)) as worker:
            best = search(start, partial(_seconds, worker, figures.setdefault(name, [])), arguments.max_candidates)
        if best is None:
            failures.append(name)
        else:
            print(f"  chosen: {best}")
            entry = Entry(gpu, dtype, operation, "timed", best)
            entries[entry.key] = entry
            tiles.write_table(table, entries.values())  # now, so that an interrupted sweep keeps what it found
            print(f"  written to {table}")
        write_report(arguments, figures)
    if failures:
        raise SystemExit(f"No candidate worked for {', '.join(failures)}. Those entries are as they were.")


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add_toy_flag(parser)
    parser.add_argument("--operations", nargs="+", choices=tiles.OPERATIONS, default=list(tiles.OPERATIONS))
    parser.add_argument("--dtypes", nargs="+", choices=tiles.DTYPES, default=["bfloat16"])
    parser.add_argument("--max-candidates", type=int, help="for each operation; default: 60, or 2 with --toy")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one candidate; default: %(default)s")
    parser.add_argument("--table", help=f"default: the table that the kernels read, or {_TOY_TABLE} with --toy")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-tune.json"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.max_candidates is None:
        arguments.max_candidates = 2 if arguments.toy else 60
    if arguments.max_candidates < 1 or not arguments.timeout > 0:
        parser.error("--max-candidates and --timeout must be positive")
    arguments.table = arguments.table or str(_TOY_TABLE if arguments.toy else tiles.SHIPPED_TABLE)
    if arguments.toy and Path(arguments.table).resolve() == tiles.SHIPPED_TABLE.resolve():
        parser.error("the interpreter's times do not belong in the table that the kernels read")
    return arguments


def _seconds(worker: Worker, record: list[dict[str, Any]], candidate: Tiles) -> float:
    try:
        seconds = worker(candidate)
    except Rejected as reason:
        record.append({"tiles": candidate._asdict(), "rejected": str(reason)})
        print(f"  {tuple(candidate)} {str(reason).splitlines()[0][:160]}", flush=True)
        return math.inf
    record.append({"tiles": candidate._asdict(), "ms": 1000 * seconds})
    print(f"  {tuple(candidate)} {1000 * seconds:.4f} ms", flush=True)
    return seconds


if __name__ == "__main__":
    main()

"""Puts the same load on an engine in this process and on `hybridlm serve`, and compares them.

A fixed number of clients each send their next request when their last one ends. The prompts are random token ids: one
of a few listings, with a checkpoint, then a question.
"""

import os
import re
import statistics
import subprocess
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.common import (
    TOKEN_IDS,
    add_common_flags,
    as_flags,
    check_agreement,
    hardware,
    model_options,
    open_engine,
    write_report,
)
from hybridlm import LLM, RequestOutput, SamplingParams
from serving.client import Client

type Job = tuple[Any, SamplingParams]


@dataclass
class Timeline:
    """When a request was sent, then when each of its tokens arrived."""

    times: list[float] = field(default_factory=lambda: [time.perf_counter()])
    results: list[RequestOutput] = field(default_factory=list)

    def note(self, output: RequestOutput) -> None:
        self.times += [time.perf_counter()] * (1 + len(output.outputs[0].token_ids) - len(self.times))
        self.results = [output]


def run_in_process(llm: LLM, jobs: list[Job], clients: int) -> list[Timeline]:
    llm.reset_prefix_cache()
    unsent, timelines, free = deque(jobs), list[Timeline](), clients
    while unsent or llm.engine.has_unfinished_requests():
        while unsent and free:
            timelines.append(Timeline())
            llm.engine.add_request(str(len(timelines) - 1), *unsent.popleft())
            free -= 1
        for output in llm.engine.step():
            timelines[int(output.request_id)].note(output)
            free += output.finished
    return timelines


def run_over_grpc(client: Client, jobs: list[Job], clients: int) -> list[Timeline]:
    def send(job: Job) -> Timeline:
        timeline = Timeline()
        for output in client.stream(*job):
            timeline.note(output)
        return timeline

    client.reset_prefix_cache()
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(send, jobs))


@contextmanager
def open_server(arguments: Namespace) -> Iterator[Client]:
    with model_options(arguments) as options:
        command = [sys.executable, "-m", "serving", "serve", str(options.pop("model")), "--port=0", *as_flags(options)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr is not None
                log = ""
                while "The engine is ready" not in log:
                    if not (line := server.stderr.readline()):
                        raise SystemExit(f"The server did not start.\n{log}")
                    log += line
                threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                with Client(re.findall(r"listens on (\S+)\. ", log)[0]) as client:
                    yield client
            finally:
                server.terminate()
                server.wait()


def summarize(rounds: Sequence[list[Timeline]]) -> dict[str, float]:
    """The median throughput of the rounds, and percentiles over the requests of them all."""

    def throughput(timelines: list[Timeline]) -> float:
        seconds = max(each.times[-1] for each in timelines) - min(each.times[0] for each in timelines)
        return sum(len(each.times) - 1 for each in timelines) / seconds

    gaps = [1000 * np.diff(timeline.times) for timelines in rounds for timeline in timelines]
    figures = {"tokens/s": statistics.median(map(throughput, rounds))}
    for name, values in (("first", [each[0] for each in gaps]), ("between", np.concatenate([e[1:] for e in gaps]))):
        figures |= {f"{name} p{rank} ms": float(np.percentile(values, rank)) for rank in (50, 99)}
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=24, help="in each round")
    parser.add_argument("--listings", type=int, default=2)
    parser.add_argument("--listing-tokens", type=int, default=200)
    parser.add_argument("--question-tokens", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=32, help="on average")
    add_common_flags(parser)
    arguments = parser.parse_args(argv)
    # Sizes that are fitted to free memory would differ between the two engines.
    longest = arguments.listing_tokens + arguments.question_tokens + arguments.new_tokens
    vars(arguments).setdefault("max_num_seqs", arguments.clients)
    vars(arguments).setdefault("kv_cache_tokens", 2 * (arguments.clients + arguments.listings) * longest)
    vars(arguments).setdefault("num_snapshot_slots", arguments.clients + arguments.listings)

    rng = np.random.default_rng(0)
    listings = rng.integers(*TOKEN_IDS, (arguments.listings, arguments.listing_tokens)).tolist()
    questions = rng.integers(*TOKEN_IDS, (arguments.requests, arguments.question_tokens)).tolist()
    prompts = [
        {"prompt_token_ids": listings[index % len(listings)] + question, "checkpoint_positions": [len(listings[0])]}
        for index, question in enumerate(questions)
    ]
    # Answers of one length would keep the clients in step.
    lengths = rng.integers(arguments.new_tokens // 2, arguments.new_tokens * 3 // 2 + 1, arguments.requests)
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, logprobs=0) for length in lengths]
    load = (list(zip(prompts, params, strict=True)), arguments.clients)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the two engines share one card
    llm = open_engine(arguments)
    with open_server(arguments) as client:
        local, served = run_in_process(llm, *load), run_over_grpc(client, *load)
        check_agreement([each.results[0] for each in local], [each.results[0] for each in served], arguments)
        # In turns, so that a change in the machine's load meets both.
        rounds = [(run_in_process(llm, *load), run_over_grpc(client, *load)) for _ in range(arguments.repeats)]

    figures = dict(zip(("in process", "gRPC"), map(summarize, zip(*rounds, strict=True)), strict=True))
    print(f"{arguments.model} on {hardware()}, {arguments.clients} clients, {arguments.repeats} rounds")
    print(f"{'':<12}" + "".join(f"{name:>16}" for name in figures["gRPC"]))
    for name, row in figures.items():
        print(f"{name:<12}" + "".join(f"{value:>16.1f}" for value in row.values()))
    print(f"gRPC keeps {figures['gRPC']['tokens/s'] / figures['in process']['tokens/s']:.1%} of the throughput.")
    write_report(arguments, figures)


if __name__ == "__main__":
    main()

"""From starting Python to the first token, with an empty compilation cache and with a warm one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.common import Answer
from benchmarks.timing import in_turns

_PROGRAM = """
import json, sys
from hybridlm import LLM, SamplingParams
options, prompt = json.loads(sys.argv[1])
(result,) = LLM(**options).generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=0), use_tqdm=False)
print(json.dumps([[result.outputs[0].token_ids[0], result.outputs[0].cumulative_logprob]]), flush=True)
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    common.add_common_flags(parser)
    parser.set_defaults(model="demo")
    arguments = parser.parse_args(argv)
    with common.model_options(arguments) as options, tempfile.TemporaryDirectory() as cache:
        options["compile_in_background"] = getattr(arguments, "compile_in_background", True)  # as for users
        cold, first = _start(options, cache)

        def warm(**overrides: Any) -> float:
            seconds, answer = _start(options | overrides, cache)
            common.check_answers([first], [answer], common.tolerance(arguments))
            return seconds

        runs = {"warm cache": partial(warm), "warm cache, enforce_eager": partial(warm, enforce_eager=True)}
        times = {"empty cache": cold} | in_turns(runs, arguments.repeats)
    print(f"{arguments.model} on {common.hardware()}, one cold start and the median of {arguments.repeats} warm ones")
    print(f"{'':<28}{'seconds':>8}")
    for name, seconds in times.items():
        print(f"{name:<28}{seconds:>8.2f}")
    common.write_report(arguments, {name: {"seconds": seconds} for name, seconds in times.items()})


def _start(options: dict[str, Any], cache: str) -> tuple[float, Answer]:
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    command = [sys.executable, "-c", _PROGRAM, json.dumps([options, {"prompt_token_ids": common.random_tokens(24)}])]
    environment |= {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(Path(__file__).parents[1])}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        line, seconds = process.stdout.readline(), time.perf_counter() - start
    if not line:
        raise SystemExit("The engine did not start. Its error is above.")
    return seconds, json.loads(line)


if __name__ == "__main__":
    main()

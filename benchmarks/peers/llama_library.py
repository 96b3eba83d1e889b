"""llama.cpp's library in float32 and in Q8_0, through the driver that `build_llama_peer` compiles."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

from benchmarks.common import Answer
from benchmarks.peers.gguf_file import write_gguf
from benchmarks.peers.peer import Contender, Group, Peer

FLOAT32, Q8_0 = "llama.cpp, forked, float32", "llama.cpp, forked, Q8_0"
# By default llama.cpp keeps keys and values in float16, whatever the weights are. Q8_0 rounds weights and
# activations to 8 bits: at the 0.8B's shape that moves a value by up to 0.52, and a wrong listing by 3.7 on average.
_TOLERANCES = MappingProxyType({FLOAT32: 0.01, Q8_0: 1.0})


@contextmanager
def open_llama_library(program: str, folder: Path, context_tokens: int, sequences: int) -> Iterator[Peer]:
    """`context_tokens` and `sequences` are the most that one workload holds."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((scratch / "log").open("a+", errors="replace"))
        files = {FLOAT32: scratch / "float32.gguf", Q8_0: scratch / "q8_0.gguf"}
        write_gguf(folder, files[FLOAT32])
        if subprocess.run([program, "quantize", files[FLOAT32], files[Q8_0]], stdout=log, stderr=log).returncode:
            raise _ended(program, log)
        contenders = {}
        for name, file in files.items():
            command = [program, "answer", *map(str, (file, os.cpu_count(), context_tokens, sequences))]
            versions, contenders[name] = stack.enter_context(_driver(command, log))
        yield Peer(versions, contenders, _TOLERANCES)


@contextmanager
def _driver(command: list[str], log: IO[str]) -> Iterator[tuple[dict[str, str], Contender]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as driver:

        def reply() -> Any:
            assert driver.stdout is not None
            if not (line := driver.stdout.readline()):
                raise _ended(command[0], log)
            return json.loads(line)

        def run(groups: list[Group], new_tokens: int) -> list[Answer]:
            integers = [new_tokens, len(groups)]
            for listing, questions in groups:
                integers += [len(listing), *listing, len(questions)]
                for question in questions:
                    integers += [len(question), *question]
            print(*integers, file=driver.stdin, flush=True)
            return list(reply())

        try:
            yield reply(), run
        finally:
            driver.kill()


def _ended(program: str, log: IO[str]) -> SystemExit:
    log.seek(0)
    return SystemExit(f"{program} ended early. Its log ends with:\n{log.read()[-2000:]}")

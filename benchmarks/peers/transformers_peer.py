"""transformers on the CPU, in float32."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import Answer
from benchmarks.peers.peer import Group, Peer

_MODES = (
    ("transformers", "plain"),
    ("transformers, cache forked", "forked"),
    ("transformers, forked and batched", "batched"),
)


@contextmanager
def open_transformers(python: str, folder: Path) -> Iterator[Peer]:
    command = [python, str(Path(__file__).with_name("transformers_worker.py")), str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def reply() -> Any:
            assert worker.stdout is not None
            if not (line := worker.stdout.readline()):
                raise SystemExit(f"transformers ended, with the error above. {python} needs torch and transformers.")
            return json.loads(line)

        def run(mode: str, groups: list[Group], new_tokens: int) -> list[Answer]:
            print(json.dumps([mode, groups, new_tokens]), file=worker.stdin, flush=True)
            return list(reply())

        try:
            slow = tuple(name for name, mode in _MODES if mode != "batched")
            yield Peer(reply(), {name: partial(run, mode) for name, mode in _MODES}, slow=slow)
        finally:
            worker.kill()

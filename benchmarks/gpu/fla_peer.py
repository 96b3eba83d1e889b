"""flash-linear-attention as an optional peer. It runs in its own process, so its Python need not be ours."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.workload import Workload
from pallas_kernels.recurrent.rule import Tokens


class PeerUnavailable(Exception):
    """The peer is absent or has failed. The message is fit for the table."""


class Peer:
    def __init__(self, bench: Bench, process: subprocess.Popen[str], folder: Path) -> None:
        self._bench, self._process, self._folder = bench, process, folder
        self.versions: dict[str, str] | None = None

    def checked_seconds(self, workload: Workload, sequences: int) -> float:
        """For a scan of `inputs.sequences`. Raises Disagreement before anything is timed."""
        self.versions = self.versions or self._reply()
        if self.versions is None:
            raise PeerUnavailable("flash-linear-attention is not installed")
        inputs, results = self._folder / "inputs.npz", self._folder / "results.npz"
        sets, slots = [tokens for tokens, _ in workload.operand_sets], slice(1, 1 + sequences)
        arrays: dict[str, Any] = {
            name: np.stack(columns).astype(np.float32).reshape(len(sets), sequences, -1, *columns[0].shape[1:])
            for name, *columns in zip(Tokens._fields, *sets, strict=True)
        }
        np.savez(inputs, **arrays, state=np.asarray(workload.state[0])[slots])
        device = "cpu" if self._bench.is_toy else "cuda"
        self._ask(inputs=str(inputs), results=str(results), sets=len(sets), device=device)

        # The peer starts every set from the same state and we go on from the last, so only the first is comparable.
        first = Workload(workload.operation, workload.dtype, workload.state, workload.operand_sets[:1])
        (out,), (pool,) = first.expected
        with np.load(results) as theirs:
            actual = theirs["out"].reshape(out.shape), theirs["state"]
        require_close("flash-linear-attention and XLA", actual, (out, np.asarray(pool)[slots]), workload.dtype)
        return float(self._ask(device=device, sample_seconds=self._bench.sample_seconds, samples=self._bench.samples))

    def _ask(self, **request: Any) -> Any:
        if self._process.poll() is None:
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        status, errors = self._process.wait(), (self._folder / "log").read_text().strip().splitlines()
        if not status:
            return None
        raise PeerUnavailable(f"flash-linear-attention failed with status {status}: {''.join(errors[-1:])}")


@contextmanager
def open_peer(bench: Bench, python: str) -> Iterator[Peer]:
    # -P keeps this folder's modules from hiding those of the peer's libraries.
    command = [python, "-P", str(Path(__file__).with_name("fla_program.py"))]
    environment = os.environ | ({"TRITON_INTERPRET": "1"} if bench.is_toy else {})
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("w") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True) as process,
    ):
        yield Peer(bench, process, Path(folder))

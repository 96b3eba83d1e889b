"""Runs and times flash-linear-attention's scan. A program of its own, which needs neither JAX nor this repository.

It writes a line of JSON with its versions, or null if the library is absent. Then it answers each line that it reads:
a request to run an .npz file of inputs, or to time the last one.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np


def main() -> None:
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if find_spec("fla") is None:
        print(json.dumps(None), file=replies, flush=True)
        return
    # Its own Triton kernels, not another library's that it may hand the call to.
    os.environ.setdefault("FLA_DISABLE_BACKEND_DISPATCH", "1")
    if os.environ.get("TRITON_INTERPRET") == "1":
        skip_autotuning()
    import fla

    versions = {"flash-linear-attention": fla.__version__, "torch": version("torch"), "triton": version("triton")}
    print(json.dumps(versions), file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "inputs" in request:
            launch, sets = load(request["inputs"], request["device"]), request["sets"]
            out, state = launch()[0]
            np.savez(request["results"], out=out.float().cpu().numpy(), state=state.cpu().numpy())
            reply = None
        else:
            reply = seconds_per_launch(launch, **request) / sets
        print(json.dumps(reply), file=replies, flush=True)


def skip_autotuning() -> None:
    """Triton's autotuner times its candidates on a GPU. In the interpreter any will do, and none need be kept."""
    from triton.runtime.autotuner import Autotuner

    os.environ["FLA_CACHE_RESULTS"] = "0"
    Autotuner.do_bench = staticmethod(lambda *_, **__: [0.0] * 3)


def load(path: str, device: str) -> Callable[[], list[Any]]:
    """q, k [sets, B, T, Hk, Dk]; v [sets, B, T, Hv, Dv]; log_gate, beta [sets, B, T, Hv]; state [B, Hv, Dk, Dv]."""
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    torch.set_grad_enabled(False)
    arrays = {name: torch.from_numpy(array).to(device) for name, array in np.load(path).items()}
    # Triton's interpreter has no bfloat16 arithmetic.
    activations = [arrays[name].to(torch.bfloat16 if device == "cuda" else torch.float32) for name in "qkv"]
    sets = list(zip(*activations, arrays["log_gate"], arrays["beta"], strict=True))
    state = arrays["state"]
    return lambda: [
        chunk_gated_delta_rule(q, k, v, g=log_gate, beta=beta, scale=1.0, initial_state=state, output_final_state=True)
        for q, k, v, log_gate, beta in sets
    ]


def seconds_per_launch(launch: Callable[[], Any], device: str, sample_seconds: float, samples: int) -> float:
    """On a GPU the launch is replayed as a CUDA graph, so that the peer is not charged for its Python."""
    import torch

    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch()
        launch = graph.replay

    def sample(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            launch()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    sample(1)
    count = 1 + int(sample_seconds / sample(3))
    return statistics.median(sample(count) for _ in range(samples))


if __name__ == "__main__":
    main()

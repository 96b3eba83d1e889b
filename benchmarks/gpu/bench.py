"""What a run measures on: an NVIDIA GPU at released sizes, or the interpreter at toy sizes."""

import os
from argparse import ArgumentParser
from typing import NamedTuple

from hybridlm.options import Options
from hybridlm.runner.device import find_device
from pallas_kernels import Backend


class Heads(NamedTuple):
    """For SSD, groups, heads, N and P. For attention, the key and query heads, and the head size twice."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int


class Bench(NamedTuple):
    """The defaults are the real sizes, with Qwen3.5-4B's heads."""

    backend: Backend = "pallas"
    # Timing
    operand_sets: int = 4  # taken in turn, so that no launch finds its inputs in the L2 cache
    sample_seconds: float = 0.05
    samples: int = 9
    copy_bytes: int = 2**31
    # Kernels
    gated_delta: Heads = Heads(16, 32, 128, 128)
    ssd: Heads = Heads(8, 128, 128, 64)
    attention: Heads = Heads(4, 16, 256, 256)
    experts: tuple[int, int, int] = (256, 512, 2048)  # groups, outputs, inputs
    active_experts: int = 8
    matrices: tuple[tuple[int, int], ...] = ((2560, 9216), (18_432, 2560))  # an MLP's: outputs, inputs
    expert_tokens: tuple[int, int] = (64, 8192)  # in decode, and in prefill
    scans: tuple[tuple[int, int], ...] = ((1, 2048), (1, 8192), (8, 1024))  # sequences, and the tokens of each
    checkpoints: int = 16
    tree_heads: Heads = Heads(4, 8, 128, 128)
    tree: tuple[int, int, int] = (512, 16, 64)  # the producer's tokens, consumers, and the tokens of each
    batch: int = 256
    context: int = 2048
    long_context: tuple[int, int] = (16, 32_768)  # rows, and the tokens of each
    ring_length: int = 16
    # The whole model
    fan_out: tuple[int, int, int] = (624, 10, 500)  # shared tokens, suffixes, and the tokens of each
    step_tokens: int = 8192  # the engine's default, so that its padding counts
    rounds: int = 3
    background_seconds: float = 15
    timed_steps: int = 16  # in each round
    step_batches: tuple[int, ...] = (1, 64, 256)
    step_context: int = 1024
    shared_prefix: tuple[int, int, int] = (64, 32_768, 32)  # rows, shared tokens, and each row's own
    drafted_batches: tuple[int, ...] = (1, 16)
    drafted_tokens: int = 384  # in an answer
    # The model's first layers
    short_tokens: int = 16_384  # in the pool
    photos: tuple[tuple[int, int], ...] = ((1024, 1024), (3000, 4000))  # height and width
    host_bytes: int = 2**30

    @property
    def is_toy(self) -> bool:
        return self.backend == "interpret"


# Sizes coincide wherever they can, so that few programs are compiled.
TOY = Bench(
    backend="interpret",
    operand_sets=1,
    sample_seconds=0.0,
    samples=1,
    copy_bytes=2**20,
    gated_delta=Heads(1, 2, 32, 32),
    ssd=Heads(1, 2, 32, 32),
    attention=Heads(1, 2, 32, 32),
    experts=(2, 32, 32),
    active_experts=1,
    matrices=((32, 32), (32, 32)),
    expert_tokens=(16, 16),
    scans=((1, 128), (2, 64)),
    checkpoints=3,
    tree_heads=Heads(1, 2, 32, 32),
    tree=(32, 3, 32),
    batch=4,
    context=40,
    long_context=(4, 40),
    ring_length=2,
    fan_out=(40, 3, 8),
    step_tokens=64,
    rounds=1,
    background_seconds=0,
    timed_steps=2,
    step_batches=(1, 4),
    step_context=8,
    shared_prefix=(4, 128, 4),
    drafted_batches=(1, 4),
    drafted_tokens=40,
    short_tokens=128,
    photos=((64, 96),),
    host_bytes=2**20,
)


def add_toy_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--toy", action="store_true", help="toy sizes through the interpreter; the times mean nothing")


def open_bench(*, toy: bool, for_default_engine: bool = False) -> Bench:
    """It starts JAX, which fixes how the card's memory is taken. A default engine must find that as it would set it."""
    if toy:
        return TOY
    if not for_default_engine:
        # The tests, the peer and the sweep's worker are processes of their own, and need room on the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = find_device(Options(model="any").gpu_share if for_default_engine else None)
    if not device.is_gpu:
        raise SystemExit(
            f"This needs an NVIDIA GPU, and JAX finds only {device.name}. "
            "To try the command without one, at toy sizes through the interpreter, pass --toy (to make: ARGS=--toy)."
        )
    return Bench()

"""An operation with its arrays on the device, to be checked and then timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.operations import XLA, Operation, State, Variant
from benchmarks.gpu.timing import Launch, seconds_per_launch


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def run(
    operation: Operation, variant: Variant, state: State, operand_sets: Sequence[tuple[Any, ...]]
) -> tuple[list[jax.Array], State]:
    """One dispatch for all the sets, so that a short kernel does not wait for Python.

    Each set has arrays of its own and every output is returned, so XLA can neither merge calls nor drop one.
    """
    outs = []
    for operands in operand_sets:
        out, state = operation(variant, state, *operands)
        outs.append(out)
    return outs, state


@dataclass
class Workload:
    operation: Operation
    dtype: str
    state: State  # never changes: each use takes a copy
    operand_sets: list[tuple[Any, ...]]

    def fresh_state(self) -> State:
        return jax.tree.map(jnp.copy, self.state)

    def compile(self, variant: Variant) -> None:
        run.lower(self.operation, variant, self.state, self.operand_sets).compile()

    def result(self, variant: Variant) -> tuple[list[jax.Array], State]:
        """The outputs and the pool, if any. Back ends may differ in a ring's dead entries, so that is left out."""
        outs, state = run(self.operation, variant, self.fresh_state(), self.operand_sets)
        return outs, state[:1]

    @cached_property
    def expected(self) -> tuple[list[jax.Array], State]:
        return self.result(XLA)

    def check(self, variant: Variant) -> None:
        require_close("The Pallas kernel and XLA", self.result(variant), self.expected, self.dtype)

    def launcher(self, variant: Variant) -> Launch:
        state = self.fresh_state()

        def launch() -> Any:
            nonlocal state
            outs, state = run(self.operation, variant, state, self.operand_sets)
            return outs, state

        return launch


def checked_seconds(bench: Bench, variant: Variant, *workloads: Workload) -> list[float]:
    """For each, the time of one call of its operation. Raises Disagreement before anything is timed."""
    for workload in workloads:
        workload.check(variant)
    times = seconds_per_launch(bench, *(workload.launcher(variant) for workload in workloads))
    return [seconds / len(workload.operand_sets) for seconds, workload in zip(times, workloads, strict=True)]

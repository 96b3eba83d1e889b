"""Runs all the cases on both back ends in one program, and compares the results on the host."""

import logging
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import jax

from hybridlm.layers.vision import VisionTower
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.scheduler import Limits
from hybridlm.self_check import verdicts
from hybridlm.self_check.case import TOLERANCE, Case, error
from hybridlm.self_check.cases import all_cases
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, triton

logger = logging.getLogger(__name__)

CHECKED_BACKENDS: tuple[Backend, ...] = ("pallas",)
"""The interpreter behaves alike on every machine, and the project's tests cover it."""
# The program runs once, so timing versions of XLA's products would cost more than it could save. They come from
# cuBLAS, as a fault in Triton's compiler must not reach both sides.
COMPILER_OPTIONS = MappingProxyType({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
_REMEDY = 'To run without the Pallas kernels, set kernel_backend="xla" (--kernel-backend xla on the command line).'


def check_kernels(
    model: Decoder,
    tower: VisionTower | None,
    limits: Limits,
    backend: Backend,
    *,
    devices: int,
    max_logprobs: int,
    draft: DraftLayer | None = None,
) -> None:
    """Raises ValueError unless `backend` can be trusted with this model. Needs only the shapes of the weights.

    It runs on the first device, at the sizes of one of `devices` parts.
    """
    if backend == "xla":
        return
    try:
        triton.back_end()
    except ImportError as fault:
        raise ValueError(
            f"The Pallas kernels need Pallas's Triton back end, which jax {jax.__version__} does not provide. {_REMEDY}"
        ) from fault
    if backend not in CHECKED_BACKENDS:
        return
    shapes = Shapes.of(
        model,
        tower,
        ring_length=limits.ring_length,
        devices=devices,
        max_logprobs=max_logprobs,
        max_drafts=limits.max_drafts,
        kv_cache_dtype=limits.kv_cache_dtype,
        draft=draft,
    )
    device = jax.local_devices()[0]
    description = verdicts.describe(device, backend, shapes)
    if verdicts.has_passed(description):
        return

    logger.info("Checking the kernels against XLA, once for this model on %s.", device.device_kind)
    cases = all_cases(shapes)
    try:
        errors = measure(cases, backend)
    except Exception as fault:  # JAX's tracer, Triton's compiler and the driver each have errors of their own
        detail = "\n".join([f"{type(fault).__name__}: {fault}", *getattr(fault, "__notes__", ())])
        raise ValueError(
            f"The Pallas kernels could not be compiled or run on {device.device_kind}. {_REMEDY}\n{detail}"
        ) from fault
    wrong = [
        f"{_name(case)} (relative error {each:.1e}, limit {tolerance:.1e})"
        for case, each in zip(cases, errors, strict=True)
        if each > (tolerance := TOLERANCE[case.dtype or shapes.dtype])
    ]
    if wrong:
        raise ValueError(
            f"On {device.device_kind} with jax {jax.__version__}, Pallas kernels disagree with XLA in {shapes.dtype}: "
            f"{', '.join(wrong)}. {_REMEDY}"
        )
    verdicts.record_pass(description)


def measure(cases: Sequence[Case], backend: Backend) -> list[float]:
    """Each case's largest `error`."""
    program = jax.jit(both_backends(cases, backend), compiler_options=dict(COMPILER_OPTIONS))
    results = jax.device_get(program([case.inputs for case in cases]))
    return [max(jax.tree.leaves(jax.tree.map(error, actual, expected))) for actual, expected in results]


def both_backends(cases: Sequence[Case], backend: Backend) -> Callable[[list[Any]], list[Any]]:
    """The program: from each case's inputs to its results on `backend` and on XLA."""

    def compare_kernels(inputs: list[Any]) -> list[Any]:
        results = []
        for case, operands in zip(cases, inputs, strict=True):
            try:
                results.append((case.run(*operands, backend=backend), case.run(*operands, backend="xla")))
            except Exception as fault:
                fault.add_note(f"This happened in {_name(case)}.")
                raise
        return results

    return compare_kernels


def _name(case: Case) -> str:
    return " + ".join(case.kernels)

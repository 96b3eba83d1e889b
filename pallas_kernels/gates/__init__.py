"""A recurrence's log gate and step size, from a layer's input: the narrow projections and what follows them."""

from pallas_kernels.gates.api import gated_delta, ssd

__all__ = ["gated_delta", "ssd"]

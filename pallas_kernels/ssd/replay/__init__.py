"""ReplaySSM decode for SSD: keep the last steps in a ring, and write the state once per ring."""

from pallas_kernels.recurrent.dispatch import flush
from pallas_kernels.recurrent.ring import MAX_LENGTH, Ring, empty_ring
from pallas_kernels.ssd.replay.api import decode

__all__ = ["MAX_LENGTH", "Ring", "decode", "empty_ring", "flush"]

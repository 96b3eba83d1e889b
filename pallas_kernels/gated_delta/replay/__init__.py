"""ReplaySSM decode for the gated delta rule: keep the last steps in a ring, and write the state once per ring."""

from pallas_kernels.gated_delta.replay.api import decode
from pallas_kernels.recurrent.dispatch import flush
from pallas_kernels.recurrent.ring import MAX_LENGTH, Ring, empty_ring

__all__ = ["MAX_LENGTH", "Ring", "decode", "empty_ring", "flush"]

"""What a ring means, entry by entry in float64. Decoding from that state is defined by `gated_delta.reference`."""

from pallas_kernels.recurrent.reference import true_state
from pallas_kernels.recurrent.ring import Ring

__all__ = ["Ring", "true_state"]

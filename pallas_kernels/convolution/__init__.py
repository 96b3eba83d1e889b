"""The short causal convolution in front of a recurrence, with its windows, its SiLU and the norms of q and k."""

from pallas_kernels.convolution.api import decode, prefill
from pallas_kernels.convolution.layout import Parts, Windows

__all__ = ["Parts", "Windows", "decode", "prefill"]

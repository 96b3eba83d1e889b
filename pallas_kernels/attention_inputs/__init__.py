"""What lies between attention's projections and attention: the norms of q and k, their rotation, and the page write."""

from pallas_kernels.attention_inputs.api import prepare
from pallas_kernels.attention_inputs.xla import rotate

__all__ = ["prepare", "rotate"]

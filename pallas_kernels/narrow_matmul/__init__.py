"""Matrix products with weights of 8 or 4 bits, which are widened only as they are used."""

from pallas_kernels.narrow_matmul.api import grouped_matmul, matmul
from pallas_kernels.narrow_matmul.matrix import NarrowMatrix, Number

__all__ = ["NarrowMatrix", "Number", "grouped_matmul", "matmul"]

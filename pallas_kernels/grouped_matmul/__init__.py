"""A matrix product in which each group of rows has its own weights, as the experts of a mixture do."""

from pallas_kernels.grouped_matmul.api import matmul

__all__ = ["matmul"]

"""Kernels for hybrid language models: arrays in, arrays out, in XLA and in Pallas."""

from pallas_kernels.checks import HEAD_SIZES, Backend

__all__ = ["HEAD_SIZES", "Backend"]

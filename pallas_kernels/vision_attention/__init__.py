"""Attention among the patches of one image, in which every patch sees every other."""

from pallas_kernels.vision_attention.api import attend

__all__ = ["attend"]

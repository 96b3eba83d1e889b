"""At the first start on a card, compares each Pallas kernel that the model uses with its XLA version."""

from hybridlm.self_check.check import check_kernels

__all__ = ["check_kernels"]

"""Who owns which page and slot, and which prefixes they stand for. Plain integers, no JAX."""

from hybridlm.cache.allocators import ZERO_SLOT
from hybridlm.cache.label import Reason
from hybridlm.cache.prefix_cache import Node, PrefixCache

__all__ = ["ZERO_SLOT", "Node", "PrefixCache", "Reason"]

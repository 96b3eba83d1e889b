"""Carries the prefix cache across a restart. docs/saved-cache.md describes the format."""

from hybridlm.saved_cache.saver import CacheSaver

__all__ = ["CacheSaver"]

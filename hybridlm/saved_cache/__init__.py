"""The prefix cache as files, to carry it across a restart. docs/saved-cache.md describes the format."""

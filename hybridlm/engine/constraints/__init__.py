"""Structured outputs: from a schema, a pattern or choices to a mask for each token."""

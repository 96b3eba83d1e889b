"""`hybridlm run-batch`: a file of OpenAI's batch requests in, a file of their results out."""

DEFAULT_WINDOW = 10_000
"""Lines that are sorted together."""

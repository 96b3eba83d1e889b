"""`hybridlm run-batch`: a file of OpenAI's batch requests in, a file of their results out."""

DEFAULT_WINDOW = 50_000
"""Lines that are sorted together, on disk. No file that OpenAI takes has more."""

"""What `hybridlm run-batch` and `hybridlm ask` share: a job that answers many rows, in bounded memory, and resumes."""

DEFAULT_WINDOW = 50_000
"""Rows that are sorted together, on disk. No batch file that OpenAI takes has more."""

"""`hybridlm run-batch`: a file of OpenAI's batch requests in, a file of their results out."""

from serving.jobs import DEFAULT_WINDOW

__all__ = ["DEFAULT_WINDOW"]

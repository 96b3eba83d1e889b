"""`python -m benchmarks.parity MODEL` checks a model's weights in this engine against transformers."""

"""Quantized checkpoints: what their configs say, and how their tensors lie in the files."""

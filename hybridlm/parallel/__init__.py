"""Tensor parallelism. One device is a group of one, so every engine takes the same path."""

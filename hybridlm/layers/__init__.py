"""Flax NNX layers over a packed token axis. They are built with shapes only; a loader fills in the weights."""

"""The GPU benchmarks, `check`, and the sweep of tile sizes, `tune`. docs/gpu.md describes both."""

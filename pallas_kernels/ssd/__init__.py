"""Mamba2's state space duality (SSD) over packed segments, reading and writing a pool of states by slot."""

from pallas_kernels.recurrent.table import ChunkTable, Segment, build_chunk_table
from pallas_kernels.ssd import replay
from pallas_kernels.ssd.api import decode, scan

__all__ = ["ChunkTable", "Segment", "build_chunk_table", "decode", "replay", "scan"]

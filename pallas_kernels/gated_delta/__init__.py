"""The gated delta rule over packed segments, reading and writing a pool of states by slot."""

from pallas_kernels.gated_delta.api import decode, scan
from pallas_kernels.recurrent.table import ChunkTable, Segment, build_chunk_table

__all__ = ["ChunkTable", "Segment", "build_chunk_table", "decode", "scan"]

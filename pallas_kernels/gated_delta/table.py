"""The chunk table, which all recurrences share, under its released name."""

from pallas_kernels.recurrent.table import CHUNK, MAX_LANES, NO_SLOT, ChunkTable, Segment, build_chunk_table

__all__ = ["CHUNK", "MAX_LANES", "NO_SLOT", "ChunkTable", "Segment", "build_chunk_table"]

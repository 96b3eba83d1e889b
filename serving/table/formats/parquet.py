"""Parquet, by pyarrow. A row's line is its number."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from serving.table.formats.source import Record, shorten

BATCH_ROWS = 256


class Parquet:
    def __init__(self, file: BinaryIO) -> None:
        with _opened(file) as parquet:
            self.schema = parquet.schema_arrow
        self.columns: list[str] = self.schema.names
        self.notes: list[str] = []
        for name, count in Counter(self.columns).items():
            if count > 1:
                raise ValueError(f"it has {count} columns named {shorten(name)!r}. Give each its own name.")
        if not sum(1 for _ in self.records(file)):
            raise ValueError("it has no rows.")

    def batches(self, file: BinaryIO) -> Iterator[pa.RecordBatch]:
        with _opened(file) as parquet:
            for group in range(parquet.num_row_groups):  # pyarrow cannot join the dictionaries of nested columns
                yield from parquet.iter_batches(BATCH_ROWS, row_groups=[group], use_threads=False)

    def records(self, file: BinaryIO) -> Iterator[Record]:
        number = 0
        for batch in self.batches(file):
            for values in zip(*map(_python_values, self.columns, batch.columns), strict=True):
                number += 1
                yield Record(number, values)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[pq.ParquetFile]:
    try:
        # Without these options pyarrow holds a whole row group, which may be the whole file.
        yield pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is damaged, or is not Parquet: {error}") from None


def _python_values(name: str, column: pa.Array) -> list[object]:
    try:
        if pa.types.is_float32(column.type):  # 0.1 would read as 0.10000000149011612
            return column.cast(pa.string()).cast(pa.float64()).to_pylist()
        if getattr(column.type, "unit", None) == "ns":
            return [_with_nanoseconds(value) for value in column]
        return column.to_pylist()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise ValueError(f"the column {name!r}, of type {column.type}, cannot be read: {error}") from None


def _with_nanoseconds(value: pa.Scalar) -> object:
    """Python's times end at microseconds, so a finer one is given as Arrow's text."""
    if value.is_valid and value.value % 1000:
        return value.cast(pa.string()).as_py() + (" ns" if pa.types.is_duration(value.type) else "")
    if pa.types.is_timestamp(value.type):
        return value.cast(pa.timestamp("us", value.type.tz)).as_py()
    return value.cast(pa.duration("us") if pa.types.is_duration(value.type) else pa.time64("us")).as_py()

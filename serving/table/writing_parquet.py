"""Writes Parquet, one bounded row group at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from serving.table.formats.json_lines import JsonLines
from serving.table.formats.parquet import BATCH_ROWS, Parquet
from serving.table.formats.values import cell_text
from serving.table.reading import Table

GROUP_ROWS = 2**14
GROUP_BYTES = 2**22


def write_parquet(table: Table, added: dict[str, type], answers: Iterable[Sequence[object]], file: BinaryIO) -> None:
    source = table.source
    if isinstance(source, Parquet):
        own, batches = source.schema, table.scan(source.batches)
    else:
        types = source.types if isinstance(source, JsonLines) else [str] * len(table.columns)
        columns = dict(zip(table.columns, types, strict=True))
        rows = (record.values for record in table.records())
        own, batches = _batch([], columns).schema, (_batch(part, columns) for part in batched(rows, BATCH_ROWS))
    schema = pa.schema([*own, *_batch([], added).schema], metadata=own.metadata)

    def joined() -> Iterator[pa.RecordBatch]:
        remaining = iter(answers)
        for batch in batches:
            new = _batch(list(islice(remaining, batch.num_rows)), added)
            yield pa.RecordBatch.from_arrays([*batch.columns, *new.columns], schema=schema)
        if next(remaining, None) is not None:
            raise ValueError(f"There are more answers than {table.path} has rows.")

    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(joined()):
            writer.write_table(pa.Table.from_batches(group))


def _groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group, rows, size = [], 0, 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= GROUP_ROWS or size >= GROUP_BYTES:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group


def _batch(rows: Sequence[Sequence[Any]], columns: dict[str, type]) -> pa.RecordBatch:
    arrays = [_array([row[place] for row in rows], kind) for place, kind in enumerate(columns.values())]
    return pa.RecordBatch.from_arrays(arrays, names=list(columns))


def _array(values: list[Any], kind: type) -> pa.Array:
    arrow_type = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}[kind]
    convert = _utf8 if kind is str else kind
    return pa.array([None if value is None else convert(value) for value in values], arrow_type)


def _utf8(value: object) -> bytes:
    return cell_text(value).encode(errors="backslashreplace")

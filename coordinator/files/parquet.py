"""Parquet, a few rows at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...protocol.errors import StartupError
from .columns import listed

_BATCH_ROWS = 64


def parquet_rows(stream: IO[bytes], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row by its column names, numbered from 1."""
    if not stream.seekable():
        raise StartupError(f"{name} is Parquet, which cannot be read from a pipe; name the file")
    try:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        names = file.schema_arrow.names
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise StartupError(f"{name} names the column {listed(repeated)} twice; rename one")
        # pandas stores a frame's index as a column of its own.
        columns = [column for column in names if not column.startswith("__index_level_")]
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.select(columns).to_pylist())
        yield from enumerate(map(_as_json, rows), 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise StartupError(f"{name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _as_json(value: Any) -> Any:
    match value:
        case dict():
            return {key: _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case float() if math.isnan(value):
            return None  # How pandas spells an empty cell.
        case None | str() | int() | float():
            return value
        case bytes():
            return value.decode(errors="surrogateescape")
        case _:
            return str(value)  # Dates, times and decimals.

"""Parquet, a few rows at a time, from one file or from a folder of shards."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...protocol.errors import InvalidRequest, StartupError
from .columns import distinct

_BATCH_ROWS = 64

Rows = Iterator[tuple[int, Mapping[str, Any]]]


class Cells(Mapping[str, Any]):
    """A row of a table. A cell is converted only when it is read, so columns that are not used may hold anything."""

    def __init__(self, names: Collection[str], column: Callable[[str], Any], index: int) -> None:
        """`column` gives an Arrow array, or a list of Python objects."""
        self._names, self._column, self._index = names, column, index

    def __getitem__(self, name: str) -> Any:
        try:
            return _as_json(self.stored(name))
        except UnicodeDecodeError:
            raise InvalidRequest(
                f"the column {name!r} holds bytes that are not text; name it with --image, or leave it out with --state"
            ) from None

    def stored(self, name: str) -> Any:
        """A cell with its bytes as they are."""
        cell = self._column(name)[self._index]
        try:
            return cell.as_py(maps_as_pydicts="strict") if isinstance(cell, pa.Scalar) else _plain(cell)
        except (pa.ArrowException, ValueError, OverflowError, KeyError, TypeError) as error:
            raise InvalidRequest(f"the cell in the column {name!r} cannot be read: {error}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def parquet_rows(stream: IO[bytes], name: str) -> Rows:
    """Each row by its column names, numbered from 1."""
    if not stream.seekable():
        raise StartupError(f"{name} is Parquet, which cannot be read from a pipe or an archive; name the plain file")
    return enumerate(_rows(stream, name, {}), 1)


def folder_rows(folder: Path) -> Rows:
    """The rows of every shard, numbered from 1 throughout."""
    for path in (found := shards(folder)):
        count_rows(path)  # A damaged shard is named before the models load.
    return enumerate(itertools.chain.from_iterable(_rows(path, str(path), keys) for path, keys in found.items()), 1)


def count_rows(path: Path) -> int:
    with _reading(str(path)):
        return pq.read_metadata(path).num_rows


def shards(folder: Path) -> dict[Path, dict[str, Any]]:
    """A folder's files in the order of their names, each with the cells that folders such as `lang=en` give it."""
    import pyarrow.dataset as ds

    with _reading(f"the folder {folder}"):
        fragments = ds.dataset(folder, partitioning="hive", ignore_prefixes=[".", "_", "README"]).get_fragments()
        found = dict(sorted((Path(each.path), ds.get_partition_keys(each.partition_expression)) for each in fragments))
    return {path: {key: _as_named(path, key, value) for key, value in keys.items()} for path, keys in found.items()}


def _as_named(shard: Path, key: str, value: Any) -> Any:
    """pyarrow reads the folder `zip=007` as the number 7. A number is kept only if it is spelt as its folder is."""
    names = [part.removeprefix(f"{key}=") for part in shard.parent.parts if part.startswith(f"{key}=")]
    return names[-1] if isinstance(value, int) and names and names[-1] != str(value) else value


def _rows(source: IO[bytes] | Path, name: str, constants: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
    with _reading(name), pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
        # pandas stores a frame's index as a column of its own.
        names = [column for column in distinct(file.schema_arrow.names, name) if "__index_level_" not in column]
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = {column: readable(batch[column]) for column in names}
            columns |= {key: pa.repeat(value, len(batch)) for key, value in constants.items() if key not in names}
            yield from (Cells(columns, columns.__getitem__, index) for index in range(len(batch)))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise StartupError(f"{name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def readable(column: Any) -> Any:
    """The column in a type whose cells Python holds as they were written."""
    # A float32 goes through its text. Widened directly, 0.1 would reach the prompt as 0.10000000149011612.
    as_text, as_double = (_for_python(pa.field("", column.type), to).type for to in (pa.string(), pa.float64()))
    return column if as_text == column.type else column.cast(as_text, safe=False).cast(as_double)


def _for_python(field: pa.Field, float32: pa.DataType) -> pa.Field:
    """The field with another type for float32, and without nanoseconds, which Python's times cannot hold."""
    match kind := field.type:
        case _ if kind == pa.float32():
            kind = float32
        case pa.TimestampType(unit="ns"):
            kind = pa.timestamp("us", kind.tz)
        case pa.Time64Type(unit="ns"):
            kind = pa.time64("us")
        case pa.DurationType(unit="ns"):
            kind = pa.duration("us")
        case pa.StructType():
            kind = pa.struct(_for_python(each, float32) for each in kind)
        case pa.MapType():
            kind = pa.map_(kind.key_field, _for_python(kind.item_field, float32))
        case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType():
            item = _for_python(kind.value_field, float32)
            kind = kind if item == kind.value_field else pa.large_list(item)
    return field.with_type(kind)


def _plain(value: Any) -> Any:
    """A Python or NumPy object, as Arrow would give it."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0):
        return list(map(_plain, value))
    return readable(pa.array([value], from_pandas=True))[0].as_py()


def _as_json(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return None if math.isnan(value) else value  # NaN is how pandas spells an empty cell.
        case dict():
            return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case bytes():
            return value.decode()
        case Decimal():
            return f"{value:f}"  # Never with an exponent, as in 0E-18.
        case _:
            return str(value)  # Dates and times.

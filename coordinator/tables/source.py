"""An input: which format it has, and which reader therefore gives its rows."""

import codecs
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ...protocol.cli.outputs import files_of
from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError
from ...protocol.settings import Limits, Settings
from ..commands.request_options import NO_OPTIONS, RequestOptions
from . import streams
from .delimited import delimited_rows
from .grid import Grid
from .json_rows import array_items, json_lines, unless_wrapped
from .questions import read_questions
from .result_tables import is_results
from .rows import Note, Records, Row, Table

_WHAT_TO_DO = "--questions FILE, or in `score` --kind classify, rerank or embed"
_ARRAY = re.compile(rb"\[\s*([{\]]|\Z)")
_SAMPLE_BYTES = 2**21
_PARQUET = b"PAR1\x15"
# The first bytes of .xlsx and .ods, which are zip archives, and of .xls.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Source:
    """An input and how it is to be read."""

    path: Path
    questions: Path | None = None
    state: Sequence[str] = ()
    _: KW_ONLY
    encoding: str | None = None
    # None if a table has a header. Otherwise its columns' names, or no names, to number them from 1.
    columns: Sequence[str] | None = None
    sheet: str | None = None
    options: RequestOptions = NO_OPTIONS
    # The values of --image, --fill (False for --no-fill), --swap, --keep and --limit.
    images: Sequence[str] = ()
    fill: bool | None = None
    swap: str | None = None
    keep: Sequence[str] = ()
    limit: int | None = None
    # Whether to refuse a file whose header or columns are in doubt. A run that began without that resumes without it.
    guarded: bool = True

    @property
    def name(self) -> str:
        return "the input" if streams.is_stdin(self.path) else str(self.path)

    @property
    def is_file(self) -> bool:
        """Whether it can be read again, as a pipe cannot."""
        is_stored = not streams.is_stdin(self.path) and (self.path.is_file() or self.path.is_dir())
        return is_stored and (not self.questions or self.questions.is_file())

    @property
    def is_table(self) -> bool:
        """Whether its rows are cells to make requests from. Otherwise they are whole requests."""
        return bool(self.questions or self.options.kind)

    def shards(self) -> list[Path] | None:
        """The Parquet files of a folder. None for any other input."""
        if streams.is_stdin(self.path) or not self.path.is_dir():
            return None
        from .parquet import shards

        return list(shards(self.path))

    def inputs(self, settings: Settings) -> list[Path | None]:
        """The files that no output of its run may replace."""
        return [self.path, self.questions, *self.options.files, *files_of(settings)]

    def asked(self, limits: Limits) -> dict[str, Any] | None:
        return read_questions(self.questions, limits) if self.questions else None

    def digest(self) -> str:
        """The SHA-256 of the file. Of a folder, that of its shards' names and digests."""
        if (shards := self.shards()) is not None:
            listing = [(str(shard.relative_to(self.path)), Source(shard).digest()) for shard in shards]
            return hashlib.sha256(ascii(listing).encode()).hexdigest()
        with streams.open_input(self.path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self, limits: Limits, note: Note = lambda _: None) -> Iterator[Row]:
        """The rows, lazily. What is wrong with the file as a whole raises `StartupError`, mostly at once.

        Label columns become the request's `gold`. `note` is told which columns were taken, and which lines skipped.
        """
        table, grid = self._table_and_grid(limits, note if self.is_table else lambda _: None)
        rows = table.rows(self._records(limits, grid))
        if not (first := next(rows, None)):
            raise StartupError(f"{self.name} holds no {'rows' if self.is_table else 'requests'}")
        return itertools.islice(itertools.chain([first], rows), self.limit)

    def estimated_rows(self, limits: Limits) -> int:
        """How many rows the file has, whatever `limit` is. Of a large text file, judged from its beginning."""
        if (shards := self.shards()) is not None:
            return _parquet_rows(shards)
        (_, grid), size, count = self._table_and_grid(limits, lambda _: None), self.path.stat().st_size, 0
        with streams.open_input(self.path) as stream:
            if stream.peek().startswith(_PARQUET):
                return _parquet_rows([self.path])
            for count, _ in enumerate(self._read(streams.decompressed(stream), limits, grid), 1):
                if count % 64 == 0 and not stream.closed and _SAMPLE_BYTES <= stream.tell() < size:
                    return round(count * size / stream.tell())
        return count

    def _table_and_grid(self, limits: Limits, note: Note) -> tuple[Table, Grid]:
        if self.state and not self.is_table:
            raise StartupError(f"--state needs {_WHAT_TO_DO}")
        if (kind := self.options.kind) and self.questions:
            raise StartupError(f"--kind {kind} asks no questions; leave out either it or --questions")
        if "max_tokens_per_doc" in self.options.fields and self.questions:
            raise StartupError("--max-tokens-per-doc cuts the texts of --kind, and cannot go with --questions")
        if (self.fill or self.swap is not None) and not self.questions:
            raise StartupError(f"{'--fill' if self.fill else '--swap'} needs --questions FILE")
        if self.images and not self.questions:
            raise StartupError("--image needs --questions FILE; a whole request holds its images in `images`")
        try:
            table = Table(self, self.asked(limits) or {}, limits, note)
        except InvalidRequest as error:
            raise StartupError(f"{self.questions}: {error}") from None
        return table, Grid(self.name, table.roles, note, self.columns)

    def _records(self, limits: Limits, grid: Grid) -> Records:
        try:
            if not streams.is_stdin(self.path) and self.path.is_dir():
                from .parquet import folder_rows

                yield from self._cells(lambda: folder_rows(self.path))
            else:
                with streams.open_input(self.path) as stream:
                    yield from self._read(streams.decompressed(stream), limits, grid)
        except OSError as error:
            raise StartupError(f"cannot read {self.name}: {error.strerror or error}") from None
        except UnicodeError as error:
            raise StartupError(f"{self.name} is not in {self.encoding} (--encoding): {error}") from None

    def _read(self, stream: io.BufferedReader, limits: Limits, grid: Grid) -> Records:
        path, name = Path(self.path.name.lower()), self.name
        suffix = Path(path.stem).suffix if path.suffix in streams.COMPRESSED_SUFFIXES else path.suffix
        if suffix == ".parquet" or stream.peek().startswith(_PARQUET):
            from .parquet import parquet_rows

            return self._cells(lambda: parquet_rows(stream, name))
        if stream.peek().startswith(_WORKBOOKS):
            from .workbook import workbook_rows

            return self._cells(lambda: workbook_rows(stream.read(), self.sheet, grid))
        text = streams.recoded(stream, self.encoding) if self.encoding else stream
        head = text.peek().removeprefix(codecs.BOM_UTF8).lstrip()
        if b"\0" in head[:16]:
            raise StartupError(
                f"{name} is not {self.encoding or 'UTF-8'} text; {streams.NOT_UTF8}, "
                "or unpack it if it is an archive other than gzip, bzip2 or zstd"
            )
        if streams.FENCE.match(head):
            raise StartupError(f"{name} {streams.IN_FENCE}")
        is_json = suffix in (".json", ".jsonl", ".ndjson") or head[:1] in b"{[" or b'\n{"' in head
        if is_json and suffix not in (".csv", ".tsv"):
            in_array = bool(_ARRAY.match(head))
            lines = (array_items if in_array else json_lines)(text, name, limits)
            return unless_wrapped(lines, name, limits, grid.roles, in_array) if self.is_table else lines
        return self._cells(lambda: delimited_rows(text, suffix == ".tsv", limits.max_line_bytes, grid))

    def _cells(self, read: Callable[[], Records]) -> Records:
        """Without questions or a kind no table can be used, and that is then the fault to report."""
        head, records = [], iter(())
        with suppress(*(() if self.is_table else [StartupError])):
            head += itertools.islice(records := read(), 1)
        if any(not isinstance(cells, bytes | DuoscoreError) and is_results(list(cells)) for _, cells in head):
            raise StartupError(
                f"{self.name} is a table of results, which holds neither the states nor each model's answers; "
                "use the file that was scored, or for `eval` and `calibrate` the JSON lines of `score -o OUT.jsonl`"
            )
        if not self.is_table:
            raise StartupError(f"{self.name} is read as a table, so it needs {_WHAT_TO_DO}")
        return itertools.chain(head, records)


def _parquet_rows(files: Sequence[Path]) -> int:
    from .parquet import count_rows  # pyarrow takes 40 MB, which a run on a text file does without.

    return sum(map(count_rows, files))

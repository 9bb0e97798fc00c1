"""Where a run's results go: to a stream, or to a file with a store beside it.

A run appends JSON lines to a journal. New JSON lines are their own journal. A table, and results that replace others,
are staged: the run works in `OUT.partial` and `OUT.partial.run`, and `OUT` is written once all rows are there.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json

from ...protocol import migrate
from ...protocol.cli.outputs import check_outputs, create, is_stream, partial_path, store_path, writing
from ...protocol.errors import StartupError
from ..tables.result_tables import TABLE_SUFFIXES, ResultTable
from ..tables.rows import Row
from ..tables.source import Source
from ..tables.streams import COMPRESSED_SUFFIXES, version_of
from .store import Locked, Manifest, Store, Tally, drop_log, manifest_of

Json = dict[str, Any]

_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".zip", ".xz", *COMPRESSED_SUFFIXES)
_LINE_START = b'{"status":"'


class Output:
    """Keeps nothing, so its store is temporary. It passes each row and result to `show`."""

    # Where the results and the store will be, and the manifest of the run that is resumed.
    path: Path | None = None
    store_path: Path | None = None
    resumed: Manifest | None = None
    # The file that holds what a stopped run has done.
    progress_path: Path | None = None
    # Set if the resumed run has left nothing to do. Its tally then stands for results that cannot be read back.
    finished: Tally | None = None
    # How many rows a resumed run does not go through again, and how much of the finished file the rows take.
    count_done = row_bytes = 0
    # Its own path, if the results that were there have been moved or deleted, and their store is left.
    inherits: Sequence[Path] = ()
    _file: IO[bytes]

    def __init__(self, show: Callable[[Row, Json], object] = lambda row, result: None) -> None:
        self._show, self._to_close = show, ExitStack()

    def done(self) -> Iterator[Json]:
        """The results that the resumed run has written."""
        return iter(())

    def not_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        return rows

    def open(self, manifest: Manifest, keeps_answers: bool) -> Store:
        """Called once the models are known, so that a failed start destroys nothing."""
        return self._to_close.enter_context(closing(Store(None, writable=True)))

    def write(self, row: Row | None, result: Json) -> None:
        """Takes every result in order. Those of `done` come without their row."""
        if row:
            self._show(row, result)

    def flush(self) -> None:
        if hasattr(self, "_file"):
            self._file.flush()

    def finish(self, manifest: Manifest) -> None:
        pass

    def close(self) -> None:
        self._to_close.close()


class Stream(Output):
    """JSON lines on stdout, or to another pipe or device."""

    def __init__(self, target: IO[bytes] | Path) -> None:
        super().__init__()
        self._target = target

    def open(self, manifest: Manifest, keeps_answers: bool) -> Store:
        target = self._target
        self._file = self._to_close.enter_context(target.open("wb")) if isinstance(target, Path) else target
        return super().open(manifest, keeps_answers)

    def write(self, row: Row | None, result: Json) -> None:
        self.row_bytes += self._file.write(to_json(result) + b"\n")


class File(Output):
    """JSON lines. It checks all that it can when it is made, and changes nothing until `open`."""

    ALWAYS_STAGED = False

    def __init__(self, path: Path, inputs: Iterable[Path | None], overwrite: bool, resume: bool) -> None:
        super().__init__()
        overwrite = overwrite and not resume
        check_outputs({"-o": path}, inputs := list(inputs), overwrite=True)
        has_begun = store_path(partial_path(path)).exists()
        self._is_staged = self.ALWAYS_STAGED or has_begun or (overwrite and _size(path) > 0)
        self.path = self._path = path
        self.progress_path = self._journal = partial_path(path) if self._is_staged else path
        self.store_path, self._resume = store_path(self._journal), resume
        files = {path, self._journal, store_path(path), self.store_path}
        check_outputs({str(file): file for file in files}, inputs, overwrite=True)
        self._seen = {file: version_of(file) for file in (path, self._journal)}
        for file in filter(self._seen.get, self._seen):
            _locked(file.open("ab"), file).close()
        # The `line` of each of the journal's whole lines, and their digest. `row_bytes` is their length.
        self._numbers, self._digest = array("q"), hashlib.sha256()
        if resume and (has_begun or _size(self._journal)):
            self._find_stopped_run()
        elif resume and self._is_staged and path.is_file():
            self._find_finished_run()
        self._check_stores(overwrite)
        if not overwrite:
            self._refuse_to_replace()
            if not path.exists() and store_path(path).exists() and not migrate.manifest(path):
                self.inherits = [path]

    def _find_stopped_run(self) -> None:
        if not (resumed := manifest_of(self._journal, resuming=True)):
            raise StartupError(f"cannot resume without {self.store_path}, which describes the run")
        if _size(self._journal):
            self._read_journal()
            if not resumed.describes(self._journal):
                raise _replaced(self._journal)
        self.resumed, self.count_done = resumed, len(self._numbers)

    def _find_finished_run(self) -> None:
        if (found := manifest_of(self._path, resuming=True)) and found.finished:
            if not found.describes(self._path) or _size(self._path) < max(found.digests, default=0):
                raise _replaced(self._path)
            self.resumed, self.finished, self.count_done = found, found.finished, found.finished.rows

    def _read_journal(self) -> None:
        with self._journal.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)].rstrip(b"\0")):
                    break  # The run was killed while it wrote this one.
                try:
                    self._numbers.append(from_json(line)["line"])
                except (ValueError, LookupError, TypeError, OverflowError):
                    raise self._edited(len(self._numbers)) from None
                self.row_bytes += len(line)
                self._digest.update(line)

    def _edited(self, place: int) -> StartupError:
        return StartupError(f"cannot resume: line {place + 1} of {self._journal} is not as it was written")

    def _check_stores(self, overwrite: bool) -> None:
        """A file in the place of a store is replaced only if it is one, or under `--overwrite`."""
        for results in {self._path, self._journal}:
            try:
                manifest_of(results)
            except StartupError as error:
                if isinstance(error, Locked):
                    raise
                if not overwrite:
                    raise StartupError(f"{error}. To replace it, pass --overwrite") from None

    def _refuse_to_replace(self) -> None:
        begun = (self._journal, store_path(self._journal)) if self._is_staged else (self._journal,)
        if not self._resume and (file := next(filter(Path.is_file, begun), None)):
            raise StartupError(f"{file} exists; pass --resume to go on with it, or --overwrite")
        # A staged run that has begun was allowed to replace `OUT`.
        if self._is_staged and not self.resumed:
            check_outputs({"-o": self._path}, (), overwrite=False)

    def done(self) -> Iterator[Json]:
        if self._numbers:
            with self._journal.open("rb") as lines:
                yield from map(from_json, islice(lines, len(self._numbers)))

    def not_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        if self.finished:
            return iter(())
        for place, number in enumerate(self._numbers):
            if not (row := next(rows, None)) or row.number != number:
                raise self._edited(place)
        return rows

    def open(self, manifest: Manifest, keeps_answers: bool) -> Store:
        if self.finished:
            return super().open(manifest, keeps_answers)
        self._check_unchanged(self._journal)
        target, path = Path(os.path.realpath(self._journal)), store_path(self._journal)
        digests = self.resumed.digests if self.resumed else {}
        self._manifest, self._digests = manifest, {size: x for size, x in digests.items() if size <= self.row_bytes}
        self._file = target.open("ab") if self._seen[self._journal] else create(target, like=self._path)
        self._to_close.enter_context(_locked(self._file, self._journal))
        # In this order, no kill leaves one run's rows beside another's manifest.
        self._file.truncate(self.row_bytes)
        if (self._resume or keeps_answers) and path.exists() and not migrate.manifest(self._journal):
            self._store = Store(path, writable=True)
        else:
            self._store = Store.create(path, self._vouching(), like=self._path)
        self._to_close.callback(self._store.close)
        self._store.set_note("manifest", self._vouching().line())
        return self._store

    def write(self, row: Row | None, result: Json) -> None:
        if row:
            self.row_bytes += self._file.write(line := to_json(result) + b"\n")
            self._digest.update(line)
            # Each time the journal has doubled, so that the manifest can vouch for the results of a killed run.
            if self.row_bytes >= 2 * self._vouched:
                self._store.set_note("manifest", self._vouching().line())

    def _vouching(self) -> Manifest:
        """The manifest, with a digest of the journal as it is now."""
        self._vouched, self._digests[self.row_bytes] = self.row_bytes, self._digest.hexdigest()
        return self._manifest.model_copy(update={"digests": self._digests})

    def finish(self, manifest: Manifest) -> None:
        if self.finished:
            return
        self._file.flush()
        os.fsync(self._file.fileno())
        self._manifest = manifest
        if self._is_staged:
            self._replace_results()
        else:
            self._store.set_note("manifest", self._vouching().line())

    def _replace_results(self) -> None:
        if self._path.exists():
            self._check_unchanged(self._path)
        self._store.seal()  # If the disk is too full for this, `OUT` and its store are still the old ones.
        with writing(self._path) as file:
            self._publish(file)
        # Without its journal the run resumes from the store alone, whose manifest may then describe `OUT`.
        self._journal.unlink()
        digests = {_size(self._path): Source(self._path).digest()} if self.ALWAYS_STAGED else self._vouching().digests
        self._store.set_note("manifest", self._manifest.model_copy(update={"digests": digests}).line())
        self._store.close()
        drop_log(store_path(self._path))
        store_path(self._journal).replace(store_path(self._path))

    def _publish(self, file: IO[bytes]) -> None:
        with self._journal.open("rb") as lines:
            shutil.copyfileobj(lines, file)

    def _check_unchanged(self, path: Path) -> None:
        if version_of(path) != self._seen[path]:
            raise StartupError(f"{path} was written by another program during this run, and is left as it is")


class TableFile(File):
    """CSV, TSV or Parquet.

    A resumed run finds its answers in the store, so the journal takes only errors and generated text.
    """

    ALWAYS_STAGED = True

    def not_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        journaled = set(self._numbers)
        return iter(()) if self.finished else (row for row in rows if row.number not in journaled)

    def open(self, manifest: Manifest, keeps_answers: bool) -> Store:
        spool = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self._path)))  # noqa: SIM115
        self._table = ResultTable(self._to_close.enter_context(spool))
        self.progress_path = self._path if self.finished else self.store_path
        return super().open(manifest, keeps_answers)

    def write(self, row: Row | None, result: Json) -> None:
        self._table.add(result, row.fields if row else None)
        # The journal stays in the order of the rows.
        if row and ("error" in result or "text" in result) and row.number > max(self._numbers[-1:], default=0):
            super().write(row, result)

    def _publish(self, file: IO[bytes]) -> None:
        self._table.write(file, self._path.suffix.lower(), self._manifest.questions)
        self.row_bytes = self._table.row_bytes or file.tell()


def output_for(path: Path, inputs: Iterable[Path | None], overwrite: bool, resume: bool) -> Output:
    """The output of `score -o`."""
    if path.suffix.lower() in _NOT_WRITTEN:
        raise StartupError(f"cannot write {path.suffix} files; use .jsonl, {', '.join(TABLE_SUFFIXES)}")
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    if not is_stream(path):
        return (TableFile if is_table else File)(path, inputs, overwrite, resume)
    if is_table:
        raise StartupError(f"{path} is not a regular file, which a table needs")
    return Stream(path)


def _replaced(results: Path) -> StartupError:
    advice = "name another file, or start again with --overwrite"
    return StartupError(f"cannot resume: {results} has been replaced or edited since its run; {advice}")


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0


def _locked(file: IO[bytes], path: Path) -> IO[bytes]:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"another run is writing {path}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return file

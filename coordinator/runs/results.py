"""Results on disk. Every run appends JSON lines to a journal, beside which a record describes the run.

New JSON lines are their own journal. A table, and results that replace others, are collected in `OUT.partial`, and
`OUT` is written from that journal once all rows are there.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import orjson

from ...protocol.cli.outputs import check_outputs, create, files_of, is_stream, writing
from ...protocol.errors import StartupError
from ...protocol.question_fit import question_digest
from ...protocol.settings import Settings
from ..api.calls import encode
from ..tables.result_tables import TABLE_SUFFIXES, write_table
from ..tables.rows import Row
from ..tables.source import Source
from ..tables.streams import COMPRESSED_SUFFIXES
from ..tables.swap import ORDER_DECIDED
from . import record as runs
from .record import Loaded, RunRecord, Tally, partial_path, record_path

# Takes one line of results.
Append = Callable[[bytes], None]

_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".zip", ".xz", *COMPRESSED_SUFFIXES)
_LINE_START = b'{"status":"'


def result_line(row: Row, reply: bytes) -> bytes:
    """A reply, with what traces it to the input and lets it be evaluated later."""
    is_scored = row.gold is not None and reply.startswith(b'{"status":"ok"')
    gold = b"," + encode(_for_evaluation(row))[1:-1] if is_scored else b""
    kept = b"," + encode({"kept": row.kept})[1:-1] if row.kept else b""
    return b'%s%s%s,"line":%d}\n' % (reply[:-1], gold, kept, row.number)


def _for_evaluation(row: Row) -> dict[str, Any]:
    fields = {"gold": row.gold, "state_digest": row.state_digest}
    if isinstance(asked := json.loads(row.line).get("questions"), dict):
        fields["question_digests"] = {name: question_digest(x) for name, x in asked.items() if isinstance(x, dict)}
    return fields


def append_to(file: IO[bytes], line: bytes) -> None:
    file.write(line)
    file.flush()


class Results:
    """Checks all that it can when it is made, and changes nothing until `open`."""

    def __init__(self, path: Path, source: Source, settings: Settings, overwrite: bool, resume: bool) -> None:
        if overwrite and resume:
            raise StartupError("--resume keeps the results and --overwrite discards them; pass one")
        if path.suffix.lower() in _NOT_WRITTEN:
            raise StartupError(f"cannot write {path.suffix} files; use .jsonl, {', '.join(TABLE_SUFFIXES)}")
        inputs = [source.path, source.questions, *source.options.files, *files_of(settings)]
        check_outputs({"-o": path}, inputs, overwrite=True)
        self._path, self.journal = path, path
        self._is_table, self._is_stream = path.suffix.lower() in TABLE_SUFFIXES, is_stream(path)
        self.resumable = source.is_file and not self._is_stream
        if self._is_table and self._is_stream:
            raise StartupError(f"{path} is not a regular file, which a table needs")
        if resume and not self.resumable:
            raise StartupError("--resume needs regular files as the input and the output, not pipes")
        self.tally, self._finished, self._stored = Tally(), None, None
        # The length and the digest of the journal's whole lines.
        self._end, self._digest = 0, hashlib.sha256()
        self._facts = runs.asked_facts(source, settings) if self.resumable else {}
        if self._is_stream:
            return

        staged = partial_path(path)
        if self._is_table or (overwrite and _size(path)) or (os.path.isfile(staged) and RunRecord.beside(staged)):
            self.journal = staged
        files = {path, self.journal, record_path(path), record_path(self.journal)}
        check_outputs({str(file): file for file in files}, inputs, overwrite=True)
        self._seen = {file: _version_of(file) for file in (path, self.journal)}
        for file in filter(self._seen.get, self._seen):
            _locked(file.open("ab"), file).close()
        if resume:
            self._find_run()
        if not overwrite:
            self._refuse_to_replace(resume)
        self._check(self._facts)

    def _find_run(self) -> None:
        if _size(self.journal):
            # The first release kept the record of a table's journal in `OUT.run`.
            is_old = self._is_table and not record_path(self.journal).exists() and record_path(self._path).exists()
            self._stored, results = RunRecord.load(self._path if is_old else self.journal), self.journal
        elif self._is_table and self._path.is_file() and not self._was_begun():
            self._stored, results = RunRecord.beside(self._path), self._path
            self._finished = self._stored and self._stored.finished
        else:
            return
        if self._stored and not (self._stored.describes(results) and self._is_whole(self._stored)):
            raise StartupError(
                f"cannot resume: {results} has been replaced or edited since its run; "
                "name another file, or start again with --overwrite"
            )

    def _is_whole(self, record: RunRecord) -> bool:
        """A journal may have lost its end, which is then scored again. A finished table may not."""
        return not self._finished or _size(self._path) >= record.size

    def _was_begun(self) -> bool:
        """Whether a run has made `OUT.partial`. That run was allowed to replace `OUT`."""
        return self.journal.is_file() and RunRecord.beside(self.journal) is not None

    def _refuse_to_replace(self, resume: bool) -> None:
        if self.journal.is_file() and not resume:
            raise StartupError(f"{self.journal} exists; pass --resume to go on with it, or --overwrite")
        if self.journal != self._path and not (self._finished or _size(self.journal) or self._was_begun()):
            check_outputs({"-o": self._path}, (), overwrite=False)
        for results in {self._path, self.journal}:
            if (record := record_path(results)).exists() and not RunRecord.beside(results):
                raise StartupError(
                    f"{record} exists, and this run would store its record there; "
                    "name another file for the results, or pass --overwrite"
                )

    def skip_done(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that a resumed run has answered already, and counts them."""
        if self._finished:
            self.tally = self._finished
            deque(rows, maxlen=0)
        if self._finished or not self._stored:
            return
        with self.journal.open("rb") as journal:
            for line in journal:
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)].rstrip(b"\0")):
                    break  # The run was killed while it wrote this one.
                try:
                    result = orjson.loads(line) if line.endswith(b"\n") else None
                except orjson.JSONDecodeError:
                    result = None
                row = next(rows, None)
                if not (row and isinstance(result, dict) and result.get("line") == row.number):
                    raise StartupError(
                        f"cannot resume: line {self.tally.rows + 1} of {self.journal} is not as it was written"
                    )
                self.tally.add(row.number, result.get("error"), result.get("warnings"), result.get(ORDER_DECIDED))
                self._end += len(line)
                self._digest.update(line)

    @contextmanager
    def open(self, loaded: Loaded) -> Iterator[Append]:
        """Appends to the journal. Called once the models are ready, so that a failed start destroys nothing."""
        self._check(loaded.facts)
        if self._is_stream or self._finished:
            with open(os.devnull if self._finished else self._path, "wb") as stream:
                yield partial(append_to, stream)
            return
        self._check_unchanged(self.journal)
        target = Path(os.path.realpath(self.journal))
        file = target.open("ab") if self._seen[self.journal] else create(target, like=self._path)
        with _locked(file, self.journal):
            # In this order, no kill leaves one run's rows beside another's record.
            file.truncate(self._end)
            earlier = self._stored.digests if self._stored else {}
            kept = {size: digest for size, digest in earlier.items() if size <= self._end}
            # The rows that are there may be the first release's, which recorded less.
            origin = loaded.origin
            if self._stored:
                origin = origin.model_copy(update={"unrecorded": self._stored.origin.unrecorded})
            record = RunRecord(origin=origin, facts=self._facts | loaded.facts, digests=kept)
            self._store(record)

            def append(line: bytes) -> None:
                append_to(file, line)
                self._end += len(line)
                self._digest.update(line)
                # Each time the journal has doubled, so that the record can vouch for the results of a killed run.
                if self._end >= 2 * record.size:
                    self._store(record)

            yield append
            os.fsync(file.fileno())
            self._finish(record.model_copy(update={"finished": self.tally}))

    def _store(self, record: RunRecord) -> None:
        record.digests[self._end] = self._digest.hexdigest()
        record.store(self.journal)

    def _finish(self, record: RunRecord) -> None:
        self._store(record)
        if self.journal == self._path:
            return
        if self._path.exists():
            self._check_unchanged(self._path)
        if self._is_table:
            write_table(self.journal, self._path)
            record = record.model_copy(update={"digests": {_size(self._path): Source(self._path).digest()}})
        else:
            with self.journal.open("rb") as lines, writing(self._path) as file:
                shutil.copyfileobj(lines, file)
        record.store(self._path)
        self.journal.unlink()
        record_path(self.journal).unlink()

    def _check_unchanged(self, path: Path) -> None:
        if _version_of(path) != self._seen[path]:
            raise StartupError(f"{path} was written by another program during this run, and is left as it is")

    def _check(self, facts: runs.Facts) -> None:
        if self._stored and (changed := runs.differences(self._stored.facts, facts)):
            advice = "restore that, name another file, or start again with --overwrite"
            raise StartupError(f"cannot resume {self._path}, since this has changed: {changed}. Either {advice}")


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0


def _version_of(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _locked(file: IO[bytes], path: Path) -> IO[bytes]:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"another run is writing {path}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return file

"""Results on disk. Every run appends JSON lines to a journal; a table is made from that once all rows are there."""

import fcntl
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import orjson

from ...protocol.errors import StartupError
from ...protocol.settings import Settings
from ..calls import encode
from . import runs
from .paths import check_output
from .rows import Row, Source
from .runs import Loaded, RunRecord, Tally
from .tables import TABLE_SUFFIXES, write_table

_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zst", ".zip")


def result_line(row: Row, reply: bytes) -> bytes:
    """A reply, with what traces it to the input and lets it be evaluated later."""
    is_scored = row.gold is not None and reply.startswith(b'{"status":"ok"')
    gold = b"," + encode({"gold": row.gold, "state_digest": row.state_digest})[1:-1] if is_scored else b""
    return b'%s%s,"line":%d}\n' % (reply[:-1], gold, row.number)


class Results:
    """Checks all that it can when it is made, and changes nothing until `open`."""

    def __init__(self, path: Path, source: Source, settings: Settings, overwrite: bool, resume: bool) -> None:
        if overwrite and resume:
            raise StartupError("--resume keeps the results and --overwrite discards them; pass one")
        if path.suffix.lower() in _NOT_WRITTEN:
            raise StartupError(f"cannot write {path.suffix} files; use .jsonl, {', '.join(TABLE_SUFFIXES)}")
        self._path, self._overwrite = path, overwrite
        self._is_table = path.suffix.lower() in TABLE_SUFFIXES
        self._is_stream = path.exists() and not path.is_file()
        self.journal = path.with_name(f"{path.name}.partial") if self._is_table else path
        self.resumable = source.is_file and not self._is_stream
        self._resumed = resume and self.journal.is_file() and self.journal.stat().st_size > 0
        self._end = 0
        self.tally = Tally()

        inputs = [source.path, source.questions]
        check_output(path, inputs, overwrite=True)
        check_output(self.journal, inputs, overwrite=True)
        if self._is_table and self._is_stream:
            raise StartupError(f"{path} is not a regular file, which a table needs")
        if resume and not self.resumable:
            raise StartupError("--resume needs regular files as the input and the output, not pipes")
        if self.journal.is_file() and not (overwrite or resume):
            raise StartupError(f"{self.journal} exists; pass --resume to go on with it, or --overwrite")
        self._stored = RunRecord.load(path) if self._resumed else None
        self._finished = None
        if self._is_table and path.is_file() and not (overwrite or self._resumed):
            self._stored = RunRecord.load(path) if resume and runs.record_path(path).exists() else None
            self._finished = self._stored and self._stored.finished
            if not self._finished:
                raise StartupError(f"{path} exists; name another file, or pass --overwrite")
        self._seen = _version_of(self.journal)
        if self._seen:
            _locked(self.journal, "ab").close()
        self._facts = runs.asked_facts(source, settings) if self.resumable else {}
        self._check(self._facts)

    def skip_done(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that a resumed run has answered already, and counts them."""
        if self._finished:
            self.tally = self._finished
            deque(rows, maxlen=0)
        if not self._resumed:
            return
        with self.journal.open("rb") as journal:
            for line in journal:
                if not line.endswith(b"\n"):
                    break  # The run was killed while it wrote this one.
                try:
                    result = orjson.loads(line)
                except orjson.JSONDecodeError:
                    result = None
                row = next(rows, None)
                if not (row and isinstance(result, dict) and result.get("line") == row.number):
                    raise StartupError(
                        f"cannot resume: line {self.tally.rows + 1} of {self.journal} is not as it was written"
                    )
                self.tally.add(row.number, result.get("error"))
                self._end += len(line)

    @contextmanager
    def open(self, loaded: Loaded) -> Iterator[IO[bytes]]:
        """The journal, to append to. Called once the models are ready, so that a failed start destroys nothing."""
        self._check(loaded.facts)
        if self._is_stream or self._finished:
            with open(os.devnull if self._finished else self._path, "wb") as stream:
                yield stream
            return
        if _version_of(self.journal) != self._seen:
            raise StartupError(f"{self.journal} was written by another program while the models loaded")
        with _locked(self.journal, "ab" if self._seen else "xb") as journal:
            # In this order, no kill leaves one run's rows beside another's record.
            if self._is_table and self._overwrite:
                self._path.unlink(missing_ok=True)
            journal.truncate(self._end)
            record = RunRecord(origin=loaded.origin, facts=self._facts | loaded.facts)
            record.store(self._path)
            yield journal
            journal.flush()
            os.fsync(journal.fileno())
            if self._is_table:
                write_table(self.journal, self._path)
                record.model_copy(update={"finished": self.tally}).store(self._path)
                self.journal.unlink()

    def _check(self, facts: runs.Facts) -> None:
        if self._stored and (changed := runs.differences(self._stored.facts, facts)):
            advice = "restore that, name another file, or start again with --overwrite"
            raise StartupError(f"cannot resume {self._path}, since this has changed: {changed}. Either {advice}")


def _version_of(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _locked(path: Path, mode: str) -> IO[bytes]:
    try:
        file = path.open(mode)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"another run is writing {path}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return file

"""The store of a run, `OUT.run`: one SQLite file with the run's manifest and its models' uncalibrated answers.

It holds no text of a row. While a run writes it, and after a kill, SQLite keeps its latest commits in `OUT.run-wal`.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError

from ...protocol import migrate
from ...protocol.cli.outputs import partial_path, store_path, writing
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ...protocol.replies import Record
from ..tables.swap import ORDER_DECIDED

# An answer's probabilities as doubles, and any other fields as JSON.
Stored = tuple[bytes, bytes | None]
Answers = dict[bytes, Stored]

VERSION = 2
# How much of a key is the digest of the state.
STATE_BYTES = 16

_APPLICATION_ID = int.from_bytes(b"duos")
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE answers (key BLOB NOT NULL UNIQUE, probabilities BLOB NOT NULL, details BLOB);
"""
# An exclusive lock keeps other runs out, and lets the log work without shared memory, which network disks lack.
_FOR_WRITING = ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL")
_KEYS_PER_STATEMENT = 256
# Answers wait in memory until a commit, or until they take this much. Sorted, they then touch each index page once.
_PENDING_BYTES, _BYTES_PER_ANSWER = 2**24, 250


@dataclass
class Warned:
    """The replies that have `warnings`."""

    replies: int = 0
    # The first warning, after the line of its row.
    first: str = ""

    def add(self, line: int, warnings: Sequence[str] | None) -> None:
        if warnings:
            self.replies += 1
            self.first = self.first or f"line {line}: {warnings[0]}"

    def summary(self) -> str:
        count = "1 reply has" if self.replies == 1 else f"{self.replies:,} replies have"
        return f"{count} warnings, the first on {self.first}"


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    first_failure: str = ""
    warned: Warned = field(default_factory=Warned)
    # Under --swap, by question: in how many rows the two orders gave different answers.
    order_decided: dict[str, int] = field(default_factory=dict)

    def add(self, result: Mapping[str, Any]) -> None:
        self.rows += 1
        if ORDER_DECIDED in result:
            for question, by_order in result[ORDER_DECIDED].items():
                self.order_decided[question] = self.order_decided.get(question, 0) + by_order
        if "warnings" in result:
            self.warned.add(result["line"], result["warnings"])
        if "error" in result:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {result['line']}: {result['error']}"


class Manifest(Record):
    """What a run was, so that `--resume` never joins two different runs."""

    provenance: Provenance
    # The input, and how it was read, by the names that a refusal gives them. Empty for a pipe.
    facts: dict[str, str | None] = Field(default_factory=dict)
    # Each question's wording, before `--fill`. In a file of requests, null for an id that has several.
    questions: dict[str, Any] = Field(default_factory=dict)
    # See `Source.guarded`.
    guarded: bool = True
    # Set once all rows are there.
    finished: Tally | None = None
    # From a number of bytes to the SHA-256 of that many at the start of the results.
    digests: dict[int, str] = Field(default_factory=dict)

    def describes(self, results: Path) -> bool:
        """Whether the results are those of this run. They may have lost their end."""
        digest = hashlib.sha256()
        with results.open("rb") as file:
            for size, expected in sorted(self.digests.items()):
                while data := file.read(min(size - file.tell(), 2**20)):
                    digest.update(data)
                if file.tell() == size and digest.hexdigest() != expected:
                    return False
            return not (self.finished and self.digests and file.read(1))


class Locked(StartupError):
    """Another run has the store open."""


class Store:
    def __init__(self, path: Path | None, writable: bool) -> None:
        """Without a path it is a temporary file, which serves a run's duplicate rows."""
        self.path, self._writable = path, writable
        self._pending, self._pending_bytes = Answers(), 0
        address = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}" if path else ""
        try:
            self._database = sqlite3.connect(address, timeout=0, uri=True, check_same_thread=False)
        except sqlite3.DatabaseError as error:
            raise self._fault(error) from None
        try:
            self._prepare()
        except StartupError:
            self._database.close()
            raise

    @classmethod
    def create(cls, path: Path, manifest: Manifest, like: Path) -> Self:
        """Replaces any file at `path` in one step, so that no kill leaves a store without its manifest."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as empty, writing(path, like) as file:
            empty.executescript(_SCHEMA).execute("INSERT INTO notes VALUES ('manifest', ?)", [manifest.line()])
            file.write(empty.serialize())
            drop_log(path)
        return cls(path, writable=True)

    def _prepare(self) -> None:
        if not self.path:
            self._database.executescript(_SCHEMA)
        elif self._writable:
            for pragma in _FOR_WRITING:
                self._run(f"PRAGMA {pragma}")
            Path(f"{os.path.realpath(self.path)}-shm").unlink(missing_ok=True)  # A reader may have left it.
        else:
            self._run("BEGIN")  # Its lock keeps writers out until the store is closed.
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise self._damaged()
        if (version := self._one("PRAGMA user_version")) != VERSION:
            raise StartupError(f"{self.path} has version {version}, and this duoscore reads {VERSION}; upgrade it")

    def get(self, keys: Sequence[bytes]) -> Answers:
        found = {key: self._pending[key] for key in self._pending.keys() & keys}
        for some in _by_statement(keys):
            rows = self._run(f"SELECT * FROM answers WHERE key IN (?{',?' * (len(some) - 1)})", some)
            found |= {row[0]: row[1:] for row in rows}
        return found

    def put(self, answers: Answers) -> None:
        """They last only once they are committed."""
        self._pending |= answers
        for probabilities, details in answers.values():
            self._pending_bytes += _BYTES_PER_ANSWER + len(probabilities) + len(details or b"")
        if self._pending_bytes > _PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        for some in _by_statement(sorted(pending)):
            values = [value for key in some for value in (key, *pending[key])]
            self._run(f"INSERT OR IGNORE INTO answers VALUES (?,?,?){',(?,?,?)' * (len(some) - 1)}", values)
        if self._database.in_transaction:
            self._run("COMMIT")

    def copy_answers(self, other: "Store") -> None:
        last = 0
        while rows := other._run("SELECT rowid, * FROM answers WHERE rowid > ? ORDER BY rowid LIMIT 256", [last]):
            self.put({row[1]: row[2:] for row in rows})
            last = rows[-1][0]

    def has_state_of(self, key: bytes) -> bool:
        """Whether it has any answer about the state in this key."""
        state = key[:STATE_BYTES]
        return bool(self._one("SELECT 1 FROM answers WHERE key BETWEEN ? AND ? LIMIT 1", state, state + b"\xff" * 32))

    def note(self, name: str) -> bytes | None:
        return self._one("SELECT value FROM notes WHERE name = ?", name)

    def set_note(self, name: str, value: bytes) -> None:
        self._run("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, value])
        self.commit()

    @property
    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate_json(self.note("manifest") or b"")
        except ValidationError:
            raise self._damaged() from None

    def answer_bytes(self) -> int:
        """About how much of the file its answers take, with their index."""
        self.commit()
        total = "SELECT total(2 * length(key) + length(probabilities) + ifnull(length(details), 0) + 20) FROM answers"
        return round(1.1 * self._one(total))

    def seal(self) -> None:
        """Moves the log into the file, which can then be renamed, copied, or read from a read-only folder."""
        self.commit()
        self._run("PRAGMA journal_mode = DELETE")

    def close(self) -> None:
        if self._writable:
            with suppress(StartupError):  # On a full disk the log stays beside the file, as after a kill.
                self.seal()
        self._writable = False
        self._database.close()

    def _one(self, query: str, *values: Any) -> Any:
        return next((row[0] for row in self._run(query, values)), None)

    def _run(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._fault(error) from None

    def _fault(self, error: sqlite3.DatabaseError) -> StartupError:
        if (code := error.sqlite_errorcode & 0xFF) == sqlite3.SQLITE_BUSY:
            return Locked(f"{self.path} is locked: another run is using it")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self._damaged()
        return StartupError(
            f"cannot {'write' if self._writable else 'read'} {self.path or 'a temporary file'}: {error}"
        )

    def _damaged(self) -> StartupError:
        return StartupError(f"{self.path} is damaged, or is not the store of a run")


def _by_statement(keys: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    return (keys[start : start + _KEYS_PER_STATEMENT] for start in range(0, len(keys), _KEYS_PER_STATEMENT))


def manifest_of(results: Path, resuming: bool = False) -> Manifest | None:
    """The manifest in the store beside these results, if there is one. Raises if it cannot be read."""
    if converted := migrate.manifest(results, resuming):
        with suppress(ValidationError):  # The file is then named as damaged.
            return Manifest.model_validate(converted)
    if not store_path(results).exists():
        return None
    with closing(Store(store_path(results), writable=False)) as store:
        return store.manifest


def stores_of(named: Path) -> list[Path]:
    """The stores that `--reuse` means: that of some results, and that of a stopped run which was to replace them."""
    results = named.with_suffix("") if named.suffix == ".run" and not store_path(named).exists() else named
    candidates = [results, partial_path(results)] if named.name else []
    for each in candidates:
        migrate.check_reusable(each)
    if not (found := list(filter(Path.exists, map(store_path, candidates)))):
        raise StartupError(f"--reuse: there is no {named}.run; name the results of `score -o` or of `eval --save`")
    return found


def only_read(reuse: Iterable[Path], out: Path | None) -> list[Path]:
    """The files of `--reuse` that no output may replace: all but those of the run that `out` itself replaces."""
    others = [named for named in reuse if named.name and not (out and named.resolve() == out.resolve())]
    return [*others, *map(store_path, others)]


def drop_log(path: Path) -> None:
    """SQLite would apply the log of a file that has been replaced to the new one."""
    for ending in ("-wal", "-shm", "-journal"):
        Path(os.path.realpath(path) + ending).unlink(missing_ok=True)

"""The store of a run, `OUT.run`: one SQLite file with the run's manifest and its models' uncalibrated answers.

It holds no text of a row. While a run writes it, and after a kill, SQLite keeps its latest commits in `OUT.run-wal`.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from ...protocol import migrate
from ...protocol.cli.outputs import partial_path, store_path, writing
from ...protocol.errors import StartupError
from .manifest import Manifest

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
_FOR_WRITING = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
_CACHE_KIB = 8192
_KEYS_PER_STATEMENT = 256


class Locked(StartupError):
    """Another run has the store open."""


class Store:
    def __init__(self, path: Path | None, writable: bool) -> None:
        """Without a path it is a temporary file, which serves a run's duplicate rows."""
        self.path, self._writable = path, writable
        address = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}" if path else ""
        with self._naming_faults():
            self._database = sqlite3.connect(address, timeout=0, uri=True, check_same_thread=False)
        try:
            with self._naming_faults():
                self._prepare()
        except StartupError:
            self._database.close()
            raise

    @classmethod
    def create(cls, path: Path, manifest: Manifest, like: Path) -> Self:
        """Replaces any file at `path` in one step, so that no kill leaves a store without its manifest."""
        with closing(sqlite3.connect(":memory:")) as empty:
            empty.executescript(_SCHEMA)
            empty.execute("INSERT INTO notes VALUES ('manifest', ?)", [manifest.line()])
            empty.commit()
            with writing(path, like) as file:
                file.write(empty.serialize())
                _drop_log(path)
        return cls(path, writable=True)

    def _prepare(self) -> None:
        if not self.path:
            self._database.executescript(_SCHEMA)
        elif self._writable:
            self._database.executescript(_FOR_WRITING)
            Path(f"{os.path.realpath(self.path)}-shm").unlink(missing_ok=True)  # A reader may have left it.
        else:
            self._database.execute("BEGIN")  # Its lock keeps writers out until the store is closed.
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise self._damaged()
        if (version := self._one("PRAGMA user_version")) != VERSION:
            raise StartupError(f"{self.path} has version {version}, and this duoscore reads {VERSION}; upgrade it")
        self._database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    def get(self, keys: Sequence[bytes]) -> Answers:
        found = {}
        with self._naming_faults():
            for some in _by_statement(keys):
                rows = self._database.execute(f"SELECT * FROM answers WHERE key IN (?{',?' * (len(some) - 1)})", some)
                found |= {row[0]: row[1:] for row in rows.fetchall()}
        return found

    def put(self, answers: Answers) -> None:
        """They last only once they are committed."""
        with self._naming_faults():
            for some in _by_statement(list(answers)):
                values = [value for key in some for value in (key, *answers[key])]
                self._database.execute(
                    f"INSERT OR IGNORE INTO answers VALUES (?,?,?){',(?,?,?)' * (len(some) - 1)}", values
                )

    def has_state_of(self, key: bytes) -> bool:
        """Whether it has any answer about the state in this key."""
        state = key[:STATE_BYTES]
        return bool(self._one("SELECT 1 FROM answers WHERE key BETWEEN ? AND ?", state, state + b"\xff" * len(key)))

    def note(self, name: str) -> bytes | None:
        return self._one("SELECT value FROM notes WHERE name = ?", name)

    def set_note(self, name: str, value: bytes) -> None:
        """Commits it."""
        with self._naming_faults():
            self._database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, value])
        self.commit()

    @property
    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate_json(self.note("manifest") or b"")
        except ValidationError:
            raise self._damaged() from None

    def set_manifest(self, manifest: Manifest) -> None:
        self.set_note("manifest", manifest.line())

    def answer_bytes(self) -> int:
        """About how much of the file its answers take, with their index."""
        total = "SELECT total(2 * length(key) + length(probabilities) + ifnull(length(details), 0) + 20) FROM answers"
        return round(1.1 * self._one(total))

    def commit(self) -> None:
        with self._naming_faults():
            self._database.commit()

    def seal(self) -> None:
        """Moves the log into the file, which can then be renamed, copied, or read from a read-only folder."""
        self.commit()
        self._one("PRAGMA journal_mode = DELETE")

    def close(self) -> None:
        if self._writable:
            with suppress(StartupError):  # On a full disk the log stays beside the file, as after a kill.
                self.seal()
        self._writable = False
        self._database.close()

    def _one(self, query: str, *values: Any) -> Any:
        with self._naming_faults():
            return next(iter(self._database.execute(query, values).fetchone() or ()), None)

    def _damaged(self) -> StartupError:
        return StartupError(f"{self.path} is damaged, or is not the store of a run")

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            match error.sqlite_errorcode & 0xFF:
                case sqlite3.SQLITE_BUSY:
                    raise Locked(f"{self.path} is locked: another run is using it") from None
                case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
                    raise self._damaged() from None
            verb = "write" if self._writable else "read"
            raise StartupError(f"cannot {verb} {self.path or 'a temporary file'}: {error}") from None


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
    found = []
    if named.name:
        results = named.with_suffix("") if named.suffix == ".run" and not store_path(named).exists() else named
        for each in (results, partial_path(results)):
            migrate.check_reusable(each)
            found += [each] if store_path(each).exists() else []
    if not found:
        raise StartupError(f"--reuse: there is no {named}.run; name the results of `score -o` or of `eval --save`")
    return list(map(store_path, found))


def only_read(reuse: Iterable[Path], out: Path | None) -> list[Path]:
    """The files of `--reuse` that no output may replace: all but those of the run that `out` itself replaces."""
    others = [named for named in reuse if named.name and not (out and named.resolve() == out.resolve())]
    return [*others, *map(store_path, others)]


def move_store(source: Path, target: Path) -> None:
    """The store must be sealed and closed."""
    _drop_log(target)
    source.replace(target)


def _drop_log(path: Path) -> None:
    """SQLite would apply the log of a file that has been replaced to the new one."""
    for ending in ("-wal", "-shm", "-journal"):
        Path(os.path.realpath(path) + ending).unlink(missing_ok=True)

"""A run's input, which must stay the same for as long as the run reads it."""

import functools
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ...protocol.errors import StartupError
from ...protocol.settings import Limits
from ..tables.rows import Row
from ..tables.source import Note, Source
from ..tables.streams import is_stdin, name_of
from .manifest import Manifest

# A file of requests may have other ids in every row.
_MOST_WORDING_BYTES = 2**20


class Reader:
    def __init__(self, source: Source, limits: Limits, resumed: Manifest | None) -> None:
        self.source = replace(source, guarded=resumed.guarded) if resumed else source
        self._limits, self._versions = limits, _versions_of(_files_of(source.path))
        # See `Manifest.questions`.
        self.questions: dict[str, Any] = {}
        self._room = _MOST_WORDING_BYTES
        # Of the latest pass: how many rows it has read, the last one's number, and that number at the last `check`.
        self.count = self._last = self._checked = 0

    def rows(self, note: Note = lambda _: None, limits: Limits | None = None) -> Iterator[Row]:
        """A pass over the input."""
        rows = self.source.rows(limits or self._limits, note)
        is_unknown = not (self.source.questions or self.source.options.kind)
        self.count = self._last = self._checked = 0
        for row in rows:
            self.count += 1
            self._last = row.number
            if row.fields and (is_unknown or (self.source.questions and not self.questions)):
                self._note_wording(row.fields)
            yield row

    def _note_wording(self, fields: dict[str, Any]) -> None:
        # A filled question holds a row's text.
        asked = self.source.asked(self._limits) if self.source.fill and self.source.is_file else fields.get("questions")
        if isinstance(asked, dict) and (self.source.is_file or not self.source.fill):
            for name, question in asked.items():
                if name in self.questions:
                    self.questions[name] = question if self.questions[name] == question else None
                elif self._room > 0:
                    self.questions[name] = question
                    self._room -= len(to_json([name, question]))

    @functools.cached_property
    def total(self) -> int | None:
        """About how many rows the whole input has, whatever `--limit` says. None for a pipe."""
        with suppress(StartupError, OSError, UnicodeError):  # The run meets that fault too, in its turn.
            return self.source.estimated_rows(self._limits) if self.source.is_file else None
        return None

    def check(self, row: Row | None = None) -> None:
        """Raises if the input has changed. Given a row, it looks only if the row was read after it last did."""
        if row and row.number <= self._checked:
            return
        last, now = self._last, _versions_of(self._versions)
        # A file that has been deleted is still read to its end.
        if any(now.get(name, version) != version for name, version in self._versions.items()):
            raise StartupError(
                f"{name_of(self.source.path)} was changed while it was being read; run again once it is whole"
            )
        self._checked = last


def _files_of(path: Path) -> list[Path | int]:
    if is_stdin(path):
        return [0]
    if not path.is_dir():
        return [path]
    from ..tables.parquet import shards

    return list(shards(path))


def _versions_of(files: Iterable[Path | int]) -> dict[Path | int, tuple[int, int, int]]:
    """Of those that are there, and are not pipes."""
    versions = {}
    for file in files:
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(file)).st_mode):
                versions[file] = status.st_ino, status.st_size, status.st_mtime_ns
    return versions

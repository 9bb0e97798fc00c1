"""A run's input: its rows, the wording of its questions, and what `--resume` checks of it."""

import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from ...protocol.errors import StartupError
from ...protocol.settings import Limits
from ..commands.request_options import KIND_FLAGS
from ..tables import Row, Source
from ..tables.rows import Note
from ..tables.streams import version_of
from .store import Manifest

Json = dict[str, Any]

# A file of requests may have other ids in every row.
_MOST_WORDING_BYTES = 2**20


class Reader:
    """A run's input, which must stay the same for as long as the run reads it."""

    def __init__(self, source: Source, limits: Limits, resumed: Manifest | None) -> None:
        self.source, self._limits = replace(source, guarded=resumed.guarded) if resumed else source, limits
        self._versions = {file: version_of(file) for file in source.shards() or [source.path]}
        # See `Manifest.questions`.
        self.questions: Json = {}
        self._room = _MOST_WORDING_BYTES
        # Of the latest pass: how many rows it has read, the last one's number, and that number at the last `check`.
        self.count = self._last = self.checked = 0

    def rows(self, note: Note = lambda _: None, limits: Limits | None = None) -> Iterator[Row]:
        """A pass over the input."""
        source, self.checked = self.source, 0
        rows = source.rows(limits or self._limits, note)
        # A filled question holds a row's text, so it is noted as it stands in its file.
        if source.fill and source.is_file:
            self._note_wording(source.asked(self._limits))
        for self.count, row in enumerate(rows, 1):
            self._last = row.number
            if row.fields and not (source.fill or (source.questions and self.questions)):
                self._note_wording(row.fields.get("questions"))
            yield row

    def _note_wording(self, asked: Any) -> None:
        for name, question in asked.items() if isinstance(asked, dict) else ():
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

    def check(self) -> None:
        """Raises if the input has changed. A file that has been deleted is still read to its end."""
        last = self._last
        if any(version_of(file) not in (None, version) for file, version in self._versions.items()):
            raise StartupError(f"{self.source.name} was changed while it was being read; run again once it is whole")
        self.checked = last

    def facts(self) -> dict[str, str | None]:
        """See `Manifest.facts`. It reads the whole input, for its digest."""
        source, asked = self.source, self.source.asked(self._limits)
        lists = {"--state": source.state, "--image": source.images, "--keep": source.keep, "--fill": source.fill}
        texts = {"--encoding": source.encoding, "--sheet": source.sheet, "--swap": source.swap, "--limit": source.limit}
        texts |= {flag: source.options.fields.get(name) for name, flag in KIND_FLAGS.items()}
        return {
            "the input": f"sha256:{source.digest()}",
            "the questions": f"sha256:{hashlib.sha256(json.dumps(asked).encode()).hexdigest()}" if asked else None,
            "--no-header or --columns": None if source.columns is None else json.dumps(source.columns),
            **{flag: json.dumps(value) if value else None for flag, value in lists.items()},
            **{flag: None if value is None else str(value) for flag, value in texts.items()},
        }

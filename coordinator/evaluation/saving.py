"""The file that `--save` writes: a line that describes the run and counts the replies, then the replies."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json

from ...protocol.cli.outputs import is_stream
from ...protocol.errors import StartupError
from ..runs.outputs import File, Output, Stream
from ..runs.store import Manifest, Store
from ..tables import Row

Json = dict[str, Any]

VERSION = 2


class _SavedFile(File):
    ALWAYS_STAGED = True

    def done(self) -> Iterator[Json]:
        if not self.finished:
            yield from super().done()
            return
        with self._path.open("rb") as lines:
            yield from map(from_json, islice(lines, 1, None))

    def not_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        if self.finished:
            deque(rows, maxlen=0)  # The evaluation counts those without a label.
        return super().not_done(rows)

    def _publish(self, file: IO[bytes]) -> None:
        file.write(_header(self._manifest))
        super()._publish(file)


class _SavedStream(Stream):
    def open(self, manifest: Manifest, keeps_answers: bool) -> Store:
        store = super().open(manifest, keeps_answers)
        self._file.write(_header(manifest))
        return store


def output_for(save: Path | None, inputs: Iterable[Path | None], overwrite: bool, resume: bool) -> Output:
    if not save:
        return Output()
    if is_stream(save) and resume:
        raise StartupError("--resume needs a regular file for --save, not a pipe")
    return _SavedStream(save) if is_stream(save) else _SavedFile(save, inputs, overwrite, resume)


def _header(manifest: Manifest) -> bytes:
    count = {"replies": manifest.finished.rows} if manifest.finished else {}
    return (
        to_json({"saved": VERSION, **manifest.provenance.model_dump(), "questions": manifest.questions, **count})
        + b"\n"
    )


def shortfall(first_line: Json, found: int) -> str | None:
    """What is wrong if `found` replies follow this line, which need not count them."""
    if (expected := first_line.get("replies", found)) is None:
        return "these results are of a run that has not finished"
    if isinstance(expected, int) and found < expected:
        return f"the results end after {found:,} of their {expected:,} replies; the file was cut short or filtered"
    return None

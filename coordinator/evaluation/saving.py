"""The file that `--save` writes: a line that names the models and counts the replies, then the replies."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pydantic_core import from_json

from ...protocol.cli.outputs import is_stream, writing
from ...protocol.errors import StartupError
from ...protocol.settings import Settings
from ..api.calls import encode
from ..runs.record import Facts, Loaded, asked_facts, differences, partial_path, record_path
from ..runs.results import Append, Results, append_to
from ..tables import Row, Source
from .scoring import Fields

_MOST_FIRST_LINE_BYTES = 2**20


class Saving:
    """Collects the replies in `PATH.partial`, which is a journal like that of `score` and resumes in the same way."""

    def __init__(self, path: Path, source: Source, settings: Settings, overwrite: bool, resume: bool) -> None:
        if resume and (is_stream(path) or not source.is_file):
            raise StartupError("--resume needs regular files as the input and for --save, not pipes")
        self._path, self._partial = path, partial_path(path)
        self._facts = asked_facts(source, settings) if source.is_file else {}
        # The facts of the run that wrote `path`, if that is the run to resume.
        self._finished: Facts | None = None
        self.results: Results | None = None
        if resume and path.exists() and not self._partial.exists():
            self._finished = _stored_facts(path)
            self._check(self._facts)
        elif not is_stream(path):
            self.results = Results(self._partial, source, settings, overwrite and not resume, resume)

    def earlier(self, rows: Iterator[Row]) -> Iterator[Fields]:
        """The replies that the resumed run has already. Takes their rows from `rows`."""
        if self._finished:
            with self._path.open("rb") as lines:
                lines.readline()
                for number, row in enumerate(rows, 2):
                    if (fields := _object(lines.readline())).get("line") != row.number:
                        raise StartupError(f"cannot resume: line {number} of {self._path} is not as it was written")
                    yield fields
        elif self.results:
            self.results.skip_done(rows)
            if done := self.results.tally.rows:
                with self.results.journal.open("rb") as lines:
                    yield from (from_json(lines.readline()) for _ in range(done))

    @contextmanager
    def open(self, loaded: Loaded, flips: bool) -> Iterator[Append]:
        """`PATH` is written once the block has ended well."""
        facts = loaded.facts | {"--flips": "on" if flips else "off"}
        self._check(facts)
        if self._finished:
            yield lambda _: None
        elif not self.results:
            with writing(self._path) as stream:
                stream.write(encode({"saved": 2} | loaded.origin.model_dump()) + b"\n")
                yield partial(append_to, stream)
        else:
            with self.results.open(Loaded(origin=loaded.origin, facts=facts)) as append:
                yield append
            with self._partial.open("rb") as lines, writing(self._path) as file:
                more = {"replies": sum(1 for _ in lines), "facts": self._facts | facts}
                file.write(encode({"saved": 2} | loaded.origin.model_dump() | more) + b"\n")
                lines.seek(0)
                shutil.copyfileobj(lines, file)
            self._partial.unlink()
            record_path(self._partial).unlink()

    def _check(self, facts: Facts) -> None:
        if self._finished and (changed := differences(self._finished, facts)):
            advice = "restore that, name another file, or start again with --overwrite and without --resume"
            raise StartupError(f"cannot resume {self._path}, since this has changed: {changed}. Either {advice}")


def _stored_facts(path: Path) -> Facts:
    with path.open("rb") as lines:
        facts = _object(lines.readline(_MOST_FIRST_LINE_BYTES)).get("facts")
    if not (facts and isinstance(facts, dict)):
        raise StartupError(
            f"cannot resume {path}, which does not describe its run; "
            "name another file, or start again with --overwrite and without --resume"
        )
    return facts


def _object(line: bytes) -> Fields:
    """Empty if the line is damaged."""
    with suppress(ValueError):
        if isinstance(fields := from_json(line), dict):
            return fields
    return {}


def shortfall(first_line: Fields, found: int) -> str | None:
    """What is wrong if `found` replies follow this line. The first release did not count them."""
    if (expected := first_line.get("replies", found)) is None:
        return "these results are of a run that has not finished"
    if isinstance(expected, int) and found < expected:
        return f"the results end after {found:,} of their {expected:,} replies; the file was cut short or filtered"
    return None

"""A file through the pipeline to an output: what `score` and `eval` share."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.console import Console

from ...protocol.calibration import Calibration, check_state_columns
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance, differences
from ...protocol.question_fit import question_digest
from ...protocol.settings import Settings
from ...protocol.tags import plain_wordings
from ..commands.display import plain
from ..supervision.description import Description
from ..tables import Row, Source
from .backends import Backend
from .manifest import Facts, Manifest, Tally, facts_of, in_flags
from .outputs import Output
from .pipeline import Job, Pipeline
from .plans import Planner
from .reader import Reader
from .store import Store, stores_of

Json = dict[str, Any]
Answered = Iterable[tuple[Row, Json]]

_HEAD_ROWS = 1000


@dataclass
class Run:
    settings: Settings
    reader: Reader
    # The rows that have no result yet.
    rows: Iterator[Row]
    pipeline: Pipeline
    output: Output
    manifest: Manifest
    # The provenance of each store that `--reuse` names.
    earlier: dict[Path | None, Provenance]
    tally: Tally = field(default_factory=Tally)
    # How long it has taken, apart from loading the models.
    seconds: float = 0.0
    # Under `--limit`, the size of the answers in its store.
    stored_bytes: int = 0

    def answer(self, jobs: Iterable[Job] | None = None) -> Answered:
        """The replies to these jobs, or else to the rows' own requests."""
        jobs = (Job.of(row, self.settings) for row in self.rows) if jobs is None else jobs
        return self.pipeline.answer(jobs, live=not self.reader.source.is_file)

    def results(self, answered: Answered) -> Iterator[Json]:
        """Writes each reply's result. Yields all results in order, with those that a resumed run had written."""
        results = ((row.number, row, result_of(row, reply)) for row, reply in answered)
        if self.output.resumed:
            done = ((result["line"], None, result) for result in self.output.done())
            results = heapq.merge(done, results, key=itemgetter(0))
        for _, row, result in results:
            if row:
                self.reader.check(row)
            self.output.write(row, result)
            self.tally.add(result)
            yield result

    def expected_rows(self) -> int | None:
        total, limit = self.reader.total, self.reader.source.limit
        return min(total, limit or total) if total else limit


def first_good(rows: Iterator[Row], most: int = _HEAD_ROWS) -> tuple[Row, Iterator[Row]]:
    """The first row that could be read, or else the last of `most` that could not; and all the rows."""
    head = []
    for row in itertools.islice(rows, most):
        head.append(row)
        if not row.error:
            break
    return head[-1], itertools.chain(head, rows)


def result_of(row: Row, reply: Json) -> Json:
    """Adds to a reply what traces it to the input, and what lets it be evaluated later."""
    if row.fields and row.gold is not None and reply["status"] == "ok":
        reply |= {"gold": row.gold, "state_digest": row.state_digest}
        if isinstance(asked := row.fields.get("questions"), dict):
            reply["question_digests"] = {name: question_digest(x) for name, x in plain_wordings(asked).items()}
    if row.kept:
        reply["kept"] = row.kept
    reply["line"] = row.number
    return reply


@contextmanager
def running(
    settings: Settings,
    reader: Reader,
    rows: Iterator[Row],
    backend: Backend,
    output: Output,
    reuse: Sequence[Path],
    messages: Console,
    facts: Facts | None = None,
    check: Callable[[Provenance], None] = lambda _: None,
) -> Iterator[Run]:
    """Checks what it can before the models load, opens the output, and finishes it once the block has ended well.

    `rows` come from `reader`, and there is at least one. `facts` are the command's own options that `--resume` checks.
    `check` may refuse the models before any file is changed.
    """
    source, resumed = reader.source, output.resumed
    first, rows = first_good(rows, most=_HEAD_ROWS if source.is_table else 1)
    source.options.check_first_row(first.line, settings)
    if settings.calibration:
        check_state_columns(Calibration.load(settings.calibration).state_columns, first.columns_read)
    facts = {**facts_of(source, settings), **(facts or {})} if output.path and source.is_file else {}
    if resumed:
        _check_resumes(output, differences(resumed.facts, facts))
    rows = output.not_done(rows)
    with _naming_os_errors(), closing(backend), closing(output), ExitStack() as stores:
        paths = {path.resolve(): path for named in reuse for path in stores_of(named)}
        # A run that is to reuse its own stopped predecessor goes on in that store.
        reuses_own = bool(output.store_path and paths.pop(output.store_path.resolve(), None))
        earlier = [stores.enter_context(closing(Store(path, writable=False))) for path in paths.values()]
        known = {store.path: store.manifest.provenance for store in earlier}
        described = _describe(backend, output, known.values(), source, first)
        check(described.provenance)
        manifest = Manifest(
            provenance=described.provenance, facts=facts, questions=reader.questions, guarded=source.guarded
        )
        pipeline = Pipeline(backend, Planner(described, settings), output.open(manifest, reuses_own), earlier)
        run = Run(settings, reader, rows, pipeline, output, manifest, known)
        since, loading_s = time.monotonic(), backend.loading_s
        with _telling_of_a_stop(run, messages):
            yield run
            reader.check()
            if earlier and output.count_done and not output.finished:
                _copy_for_resumed_rows(run)
            run.seconds = time.monotonic() - since - (backend.loading_s - loading_s)
            run.stored_bytes = pipeline.store.answer_bytes() if output.path and source.limit else 0
            output.finish(manifest.model_copy(update={"questions": reader.questions, "finished": run.tally}))


def _describe(
    backend: Backend, output: Output, earlier: Iterable[Provenance], source: Source, first: Row
) -> Description:
    """The backend's models, with the run's options. Refuses to resume with others, if it can before they load."""
    resumed = output.resumed and output.resumed.provenance

    def checked(described: Description) -> Description:
        options = replace(source.options, fields={**source.options.fields, "_opt": described.force_opt}).recorded()
        update = {
            "options": options,
            "state_columns": first.columns_read,
            "unrecorded": resumed.unrecorded if resumed else (),
        }
        provenance = described.provenance.model_copy(update=update)
        if resumed:
            _check_resumes(output, resumed.differences(provenance))
        if described.calibration:
            check_state_columns(described.calibration.state_columns, first.columns_read)
        return described.with_provenance(provenance)

    if resumed and (planned := backend.planned()):
        checked(planned)
    return checked(backend.describe([resumed, *earlier] if resumed else list(earlier)))


def _check_resumes(output: Output, changed: Mapping[str, str]) -> None:
    if changed:
        raise StartupError(
            f"cannot resume {output.path}, since this has changed: {in_flags(changed)}. "
            f"Restore that, name another file, or start again with --overwrite and without --resume. "
            f"--reuse {output.path} then keeps the answers that still hold"
        )


def _copy_for_resumed_rows(run: Run) -> None:
    """A kill loses the copies of the last few seconds, although their rows may have been written."""
    rows = itertools.islice(run.reader.rows(), run.output.count_done)
    deque(run.pipeline.find(Job.of(row, run.settings) for row in rows), maxlen=0)


@contextmanager
def _telling_of_a_stop(run: Run, messages: Console) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, StartupError, OSError):
        if run.output.path and run.tally.rows > run.output.count_done:
            advice = " The same command with --resume goes on from there." if run.reader.source.is_file else ""
            stopped = f"Stopped: {run.output.progress_path} holds the first {run.tally.rows:,} rows.{advice}"
            messages.print(plain(stopped), soft_wrap=True)
        raise


@contextmanager
def _naming_os_errors() -> Iterator[None]:
    """On a full disk, closing a file fails too."""
    try:
        yield
    except BrokenPipeError:
        raise  # As with `| head`, which typer ends quietly.
    except OSError as error:
        raise StartupError(f"stopped before the end: {error.strerror}") from None

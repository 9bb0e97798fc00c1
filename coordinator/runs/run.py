"""A file through the pipeline to an output: what `score` and `eval` share."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal

from ...protocol.calibration import Calibration
from ...protocol.cli.outputs import store_path
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance, differences, other_state
from ...protocol.question_fit import question_digest
from ...protocol.settings import Settings
from ...protocol.tags import plain_wordings
from ..commands.display import plain
from ..commands.request_options import naming_flags
from ..supervision.description import Description
from ..tables import Row, Source
from .backends import Backend
from .outputs import Output
from .pipeline import Job, Pipeline
from .plans import Planner
from .progress import with_progress
from .reader import Reader
from .store import Manifest, Store, Tally, stores_of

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
    messages: Console
    # The provenance of each store that `--reuse` names.
    earlier: dict[Path | None, Provenance]
    # Whether it goes on in the store of an earlier run.
    continues: bool
    tally: Tally = field(default_factory=Tally)
    # How long it has taken, apart from loading the models.
    seconds: float = 0.0
    # Under `--limit`, the size of the answers in its store.
    stored_bytes: int = 0

    def answer(self, jobs: Iterable[Job] | None = None) -> Answered:
        """The replies to these jobs, or else to the rows' own requests."""
        jobs = map(Job.of, self.rows, itertools.repeat(self.settings)) if jobs is None else jobs
        return self.pipeline.answer(jobs, live=not self.reader.source.is_file)

    def results(
        self, answered: Answered, expected_rows: Callable[[], int | None] | None = None, bar: Console | None = None
    ) -> Iterator[Json]:
        """Writes each reply's result. Yields all results in order, with those that a resumed run had written.

        It shows its progress, as a bar if `bar` or else the messages' console is a terminal.
        """
        reader, output, screen = self.reader, self.output, bar or self.messages
        if output.resumed and output.progress_path == output.store_path:
            self.messages.print(plain(f"Resuming with the answers in {output.store_path}."), soft_wrap=True)
        elif output.count_done:
            self.messages.print(f"Resuming after {output.count_done:,} rows.")
        total = expected_rows or self.expected_rows
        answered = with_progress(answered, screen, screen.is_terminal, total, output.count_done)
        results = ((row.number, row, result_of(row, reply)) for row, reply in answered)
        if output.resumed:
            results = heapq.merge(((each["line"], None, each) for each in output.done()), results, key=itemgetter(0))
        for number, row, result in results:
            if row and number > reader.checked:
                reader.check()
            output.write(row, result)
            self.tally.add(result)
            yield result

    def expected_rows(self) -> int | None:
        total, limit = self.reader.total, self.reader.source.limit
        return min(total, limit or total) if total else limit

    def summary(self) -> Iterator[str]:
        """What was looked up, and why the rest was not. Under `--limit`, what the whole input would cost."""
        work, now = self.pipeline.work, self.manifest.provenance
        total = work.computed + work.reused + work.repeated
        if self.earlier and total:
            causes = {
                "for new, changed or failed rows": work.of_new_rows,
                "for other questions, options or models": work.computed - work.of_new_rows,
            }
            computed = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
            yield f"Reused {work.reused:,} of {total:,} answers." + (f" Computed {computed}." if computed else "")
        for path, earlier in self.earlier.items():
            # Answers are stored before any calibration, and without their model's role.
            earlier = earlier.model_copy(update={"calibration": now.calibration, "drafter": now.drafter})
            changed = earlier.differences(now)
            if states := other_state(earlier, now):
                changed["state"] = "the state's columns ({}, now {})".format(*map(" + ".join, states))
            if work.computed and changed:
                yield f"Since {path}, this has changed: {_in_flags(changed)}."
        if work.repeated:
            source = "an earlier run or row" if self.continues else "an earlier row with the same state"
            yield f"Took {work.repeated:,} of {total:,} answers from {source}."
        rows = self.reader.total if self.reader.source.limit and not self.output.resumed else None
        if rows and (scale := rows / self.reader.count) > 1:
            costs = [str(timedelta(seconds=round(scale * self.seconds)))]
            costs += [f"{scale * tokens:,.0f} tokens of {role}" for role, tokens in work.tokens.items()]
            if disk := self.output.row_bytes + self.stored_bytes:
                costs.append(f"{decimal(round(scale * disk))} of disk")
            listed = " and ".join(filter(None, [", ".join(costs[:-1]), costs[-1]]))
            proviso = ", but only if as many of their answers are stored as of these" if work.reused else ""
            yield f"At this rate, all {rows:,} rows would take about {listed}{proviso}."


def first_good(rows: Iterator[Row], most: int = _HEAD_ROWS) -> tuple[Row, Iterator[Row]]:
    """The first row that could be read, or else the last of `most` that could not; and all the rows."""
    head = [next(rows)]
    while head[-1].error and len(head) < most and (row := next(rows, None)):
        head.append(row)
    return head[-1], itertools.chain(head, rows)


def result_of(row: Row, reply: Json) -> Json:
    """Adds to a reply what traces it to the input, and what lets it be evaluated later."""
    if row.fields and (gold := row.fields.get("gold")) is not None and reply["status"] == "ok":
        reply |= {"gold": gold, "state_digest": row.state_digest}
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
    facts: Mapping[str, str] = {},
    check: Callable[[Provenance], None] = lambda _: None,
) -> Iterator[Run]:
    """Checks what it can before the models load, opens the output, and finishes it once the block has ended well.

    `rows` come from `reader`, and there is at least one. `facts` are the command's own options that `--resume` checks.
    `check` may refuse the models before any file is changed.
    """
    source, resumed = reader.source, output.resumed
    first, rows = first_good(rows, most=_HEAD_ROWS if source.is_table else 1)
    if settings.calibration:
        source.options.check_first_row(first.line, calibration := Calibration.load(settings.calibration), settings)
        calibration.check_state(first)
    if "_chunk_tokens" in source.options.fields and len(first.state_columns) > 1:
        raise StartupError("--chunk-tokens splits one text, and the state has several columns; name one with --state")
    recorded = {**reader.facts(), **facts} if output.path and source.is_file else {}
    if resumed:
        _check_resumes(output, differences(resumed.facts, recorded))
    rows = output.not_done(rows)
    with _naming_os_errors(), closing(backend), closing(output), ExitStack() as stores:
        paths = {path.resolve(): path for named in (*reuse, *output.inherits) for path in stores_of(named)}
        # A run that is to reuse its own stopped predecessor goes on in that store.
        reuses_own = bool(output.store_path and paths.pop(output.store_path.resolve(), None))
        opened = {real: stores.enter_context(closing(Store(path, writable=False))) for real, path in paths.items()}
        earlier, replaced = list(opened.values()), output.path and opened.get(store_path(output.path).resolve())
        known = {store.path: store.manifest.provenance for store in earlier}
        described = _describe(backend, output, list(known.values()), source, first)
        check(provenance := described.provenance)
        manifest = Manifest(provenance=provenance, facts=recorded, questions=reader.questions, guarded=source.guarded)
        pipeline = Pipeline(backend, Planner(described, settings), output.open(manifest, reuses_own), earlier)
        pipeline.flush = output.flush
        run = Run(settings, reader, rows, pipeline, output, manifest, messages, known, bool(resumed) or reuses_own)
        since = time.monotonic()
        try:
            yield run
            reader.check()
            if earlier and output.count_done and not output.finished:
                # A kill loses the latest copies of reused answers, although their rows may have been written.
                done = itertools.islice(reader.rows(), output.count_done)
                deque(pipeline.find(Job.of(row, settings) for row in done), maxlen=0)
            run.seconds = time.monotonic() - since - backend.loading_s
            run.stored_bytes = pipeline.store.answer_bytes() if output.path and source.limit else 0
            if replaced and not output.finished:
                # Next week's file may have rows or questions that this one lacks.
                pipeline.store.copy_answers(replaced)
            output.finish(manifest.model_copy(update={"questions": reader.questions, "finished": run.tally}))
        except (KeyboardInterrupt, StartupError, OSError):
            if output.path and run.tally.rows > output.count_done:
                advice = " The same command with --resume goes on from there." if source.is_file else ""
                stopped = f"Stopped: {output.progress_path} holds the first {run.tally.rows:,} rows.{advice}"
                messages.print(plain(stopped), soft_wrap=True)
            raise


def _describe(backend: Backend, output: Output, earlier: list[Provenance], source: Source, first: Row) -> Description:
    """The backend's models, with the run's options. Refuses to resume with others, if it can before they load."""
    resumed = output.resumed and output.resumed.provenance
    of_the_run = {"state_columns": first.state_columns, "state_keys": first.state_keys}
    of_the_run["unrecorded"] = resumed.unrecorded if resumed else ()

    def checked(described: Description) -> Description:
        options = replace(source.options, fields={**source.options.fields, "_opt": described.force_opt}).recorded()
        provenance = described.provenance.model_copy(update=of_the_run | {"options": options})
        if resumed:
            _check_resumes(output, resumed.differences(provenance))
        if described.calibration:
            described.calibration.check_state(first)
        return described.with_provenance(provenance)

    if resumed and (planned := backend.planned()):
        checked(planned)
    return checked(backend.describe([resumed, *earlier] if resumed else earlier))


def _check_resumes(output: Output, changed: Mapping[str, str]) -> None:
    if changed:
        raise StartupError(
            f"cannot resume {output.path}, since this has changed: {_in_flags(changed)}. "
            f"Restore that, name another file, or start again with --overwrite and without --resume. "
            f"--reuse {output.path} then keeps the answers that still hold"
        )


def _in_flags(changed: Mapping[str, str]) -> str:
    """Some `differences`, for someone who sets a run's options with flags."""
    return naming_flags("; ".join(changed.values())).replace("_opt (", "--force-opt (")


@contextmanager
def _naming_os_errors() -> Iterator[None]:
    """On a full disk, closing a file fails too."""
    try:
        yield
    except BrokenPipeError:
        raise  # As with `| head`, which typer ends quietly.
    except OSError as error:
        raise StartupError(f"stopped before the end: {error.strerror}") from None

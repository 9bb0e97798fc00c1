"""`duoscore score`: a file of requests through a supervised worker, or through many."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from rich.console import Console

from ...protocol.cli.outputs import is_stream
from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of, warnings_of
from ..commands.display import plain, show_models, show_reply
from ..commands.request_options import NO_OPTIONS, RequestOptions
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings, RunSettings
from ..tables import Row, Source
from ..tables.swap import order_decided
from .classifiers import check_model_reads, with_implied_kind
from .order_hint import hinting
from .progress import progress
from .record import Loaded, Tally
from .results import Append, Results, append_to, result_line
from .row_replies import Replies
from .row_scorer import RemoteRowScorer, RowScorer

# Starts the models and answers rows: all of the source's, after skipping a given number.
Engine = Callable[
    [CoordinatorSettings, Source, Iterator[Row], int, Console], AbstractContextManager[tuple[Loaded, Replies]]
]


def start(
    settings: CoordinatorSettings, messages: Console, options: RequestOptions = NO_OPTIONS
) -> RowScorer | RemoteRowScorer:
    if isinstance(settings, RunSettings) and settings.server:
        with messages.status(plain(f"Waiting for {settings.server}")):
            duo = RemoteRowScorer(settings, options)
    else:
        fetch_models(settings)  # Before the spinner, since a download draws bars of its own.
        with messages.status(plain(f"Loading {' and '.join(model.name for model in settings.models())}")):
            duo = RowScorer(settings, options)
    if messages.is_terminal and duo.ready:
        messages.print(show_models(duo.ready))
    return duo


@contextmanager
def one_worker(
    settings: CoordinatorSettings, source: Source, rows: Iterator[Row], skipped: int, messages: Console
) -> Iterator[tuple[Loaded, Replies]]:
    def say(text: str) -> None:
        messages.print(plain(text, "yellow"), soft_wrap=True)

    with start(settings, messages, source.options) as duo, hinting(duo, rows, source.options, say) as watched:
        yield duo.loaded(), duo.replies(watched)


def score_file(
    settings: CoordinatorSettings, source: Source, out: Path | None, overwrite: bool, resume: bool, engine: Engine
) -> int:
    """Returns the exit status: 0, or 1 if any row failed."""
    if resume and not out:
        raise StartupError("--resume needs -o OUT")
    messages = Console(stderr=True, highlight=False)

    def say(text: str, style: str = "") -> None:
        messages.print(plain(text, style), soft_wrap=True)

    source = with_implied_kind(source, settings)
    rows = source.rows(settings, note=partial(say, style="dim"))
    first = next(rows)
    source.options.check_first_row(first.line, settings)
    rows = itertools.chain([first], rows)
    if results := out and Results(out, source, settings, overwrite, resume):
        results.skip_done(rows)
    tally = results.tally if results else Tally()
    if before := tally.rows:
        say(f"Resuming after {before:,} rows.")
    records = partial(source.records, settings) if source.is_file else None
    stdout = nullcontext(None if sys.stdout.isatty() else partial(append_to, sys.stdout.buffer))
    # JSON lines that are piped to another program may well end on this terminal, across a progress bar.
    piped = is_stream(out) if out else not (sys.stdout.isatty() or sys.stdout.seekable())
    try:
        with engine(settings, source, rows, before, messages) as (loaded, replies):
            check_model_reads(first, source, loaded)
            since = time.monotonic()
            with results.open(loaded) if results else stdout as append:
                _write(replies, append, piped, tally, records, messages)
            seconds = time.monotonic() - since
    except BrokenPipeError:
        raise  # As with `| head`, which typer ends quietly.
    except (KeyboardInterrupt, StartupError, OSError) as error:
        if results and tally.rows > before:
            advice = " The same command with --resume goes on from there." if results.resumable else ""
            say(f"Stopped: {results.journal} holds the first {tally.rows:,} rows.{advice}")
        if isinstance(error, OSError):
            raise StartupError(f"stopped before the end: {error.strerror}") from None
        raise
    if tally.warned.replies:
        say(tally.warned.summary(), "yellow")
    for question, count in tally.order_decided.items():
        scored = tally.rows - tally.failed
        say(f"Swapping changed the answer to {question!r} in {count:,} of {scored:,} rows ({count / scored:.0%}).")
    summary = f"Scored {tally.rows - tally.failed:,} of {tally.rows:,} requests"
    summary += f", the last {tally.rows - before:,} in {seconds:.1f} s." if before else f" in {seconds:.1f} s."
    if tally.failed:
        summary += f" {tally.failed:,} failed, the first on {tally.first_failure}"
    say(summary, "red" if tally.failed else "")
    return 1 if tally.failed else 0


def _write(
    replies: Replies,
    append: Append | None,
    piped: bool,
    tally: Tally,
    records: Callable[[], Iterable[object]] | None,
    messages: Console,
) -> None:
    """Gives each reply to `append`, or else draws it."""
    screen = messages if append else Console(file=sys.__stdout__, highlight=False)
    with progress(screen, screen.is_terminal and not piped, tally.rows, records) as update:
        for row, reply in replies:
            if append:
                append(result_line(row, reply))
            else:
                screen.print(show_reply(row.number, row.line, reply, screen.width))
            tally.add(row.number, error_of(reply), warnings_of(reply), order_decided(reply) if row.swapped else None)
            update(tally.rows)

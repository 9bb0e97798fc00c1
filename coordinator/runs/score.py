"""`duoscore score`."""

import gc
import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from rich.console import Console

from ...protocol.cli.outputs import files_of, is_stream
from ...protocol.errors import StartupError
from ..commands.display import plain, show_reply
from ..commands.request_options import RequestOptions
from ..supervision.settings import CoordinatorSettings
from ..tables import Row, Source
from . import summary
from .backends import Backend, backend_of
from .classifiers import check_model_reads, with_implied_kind
from .manifest import Facts
from .outputs import Output, Stream, output_for
from .progress import with_progress
from .reader import Reader
from .run import Answered, Run, running


def score_file(
    settings: CoordinatorSettings,
    source: Source,
    out: Path | None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    reuse: Sequence[Path] = (),
    backend: Callable[[CoordinatorSettings, Console, RequestOptions], Backend] = backend_of,
    stage: Callable[[Run], Answered] = Run.answer,
    facts: Facts | None = None,
) -> int:
    """Returns the exit status: 0, or 1 if any row failed. `stage` gives the reply to each of the run's rows."""
    if resume and not (out and source.is_file and not is_stream(out)):
        raise StartupError("--resume needs -o OUT, and regular files as the input and the output, not pipes")
    # Collections would walk the rows in flight again and again, and find nothing.
    gc.set_threshold(100_000)
    messages = screen = Console(stderr=True, highlight=False)

    def say(text: str, style: str = "") -> None:
        messages.print(plain(text, style), soft_wrap=True)

    source = with_implied_kind(source, settings)
    if out:
        inputs = [source.path, source.questions, *source.options.files, *files_of(settings)]
        output = output_for(out, inputs, overwrite, resume)
    elif sys.stdout.isatty():
        screen = Console(file=sys.__stdout__, highlight=False)
        output = Output(partial(_draw, screen))
    else:
        output = Stream(sys.stdout.buffer)
    # JSON lines that are piped to another program may well end on this terminal, across a progress bar.
    piped = is_stream(out) if out else not (sys.stdout.isatty() or sys.stdout.seekable())
    reader = Reader(source, settings, output.resumed)
    first = next(rows := reader.rows(note=partial(say, style="dim")))
    rows, models = itertools.chain([first], rows), backend(settings, messages, source.options)
    check = partial(check_model_reads, first, source)
    with running(settings, reader, rows, models, output, reuse, messages, facts, check) as run:
        if output.count_done:
            say(f"Resuming after {output.count_done:,} rows.")
        bar = screen.is_terminal and not piped
        answered = with_progress(stage(run), screen, bar, run.expected_rows, output.count_done)
        deque(run.results(answered), maxlen=0)
    return _sum_up(run, say)


def _draw(screen: Console, row: Row, result: dict[str, Any]) -> None:
    screen.print(show_reply(row.number, row.line, to_json(result), screen.width))


def _sum_up(run: Run, say: Callable[..., None]) -> int:
    tally, before = run.output.finished or run.tally, run.output.count_done
    scored = tally.rows - tally.failed
    if tally.warned.replies:
        say(tally.warned.summary(), "yellow")
    for question, count in tally.order_decided.items():
        say(f"Swapping changed the answer to {question!r} in {count:,} of {scored:,} rows ({count / scored:.0%}).")
    for text in summary.savings(run):
        say(text)
    total = f"Scored {scored:,} of {tally.rows:,} requests"
    total += f", the last {tally.rows - before:,} in {run.seconds:.1f} s." if before else f" in {run.seconds:.1f} s."
    if tally.failed:
        total += f" {tally.failed:,} failed, the first on {tally.first_failure}"
    say(total, "red" if tally.failed else "")
    for text in summary.projection(run):
        say(text)
    return 1 if tally.failed else 0

"""`duoscore score`."""

import gc
import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from rich.console import Console

from ...protocol.calibration import Calibration
from ...protocol.cli.outputs import files_of, is_stream
from ...protocol.errors import StartupError
from ..agreement.promise import DECISIONS, NO_STAGE, Promise
from ..commands.display import plain, show_reply
from ..commands.request_options import RequestOptions
from ..supervision.settings import CoordinatorSettings, server_of
from ..tables import Row, Source
from . import summary
from .backends import Backend, backend_of
from .classifiers import check_model_reads, with_implied_kind
from .outputs import Output, Stream, output_for
from .progress import with_progress
from .reader import Reader
from .run import Answered, Run, running
from .store import only_read


def score_file(
    settings: CoordinatorSettings,
    source: Source,
    out: Path | None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    reuse: Sequence[Path] = (),
    backend: Callable[[CoordinatorSettings, Console, RequestOptions], Backend] = backend_of,
    promise: Promise | None = None,
    stage: Callable[[Run], Answered] = Run.answer,
) -> int:
    """Returns the exit status: 0, or 1 if any row failed. Without a `promise`, `stage` gives the rows' replies."""
    if resume and not (out and source.is_file and not is_stream(out)):
        raise StartupError("--resume needs -o OUT, and regular files as the input and the output, not pipes")
    # Collections would walk the rows in flight again and again, and find nothing.
    gc.set_threshold(100_000)
    if promise:
        _check_promise(promise, source, settings)
    messages = screen = Console(stderr=True, highlight=False)

    def say(text: str, style: str = "") -> None:
        messages.print(plain(text, style), soft_wrap=True)

    source = with_implied_kind(source, settings, out)
    if out:
        inputs = [source.path, source.questions, *source.options.files, *files_of(settings), *only_read(reuse, out)]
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
    with ExitStack() as to_close:
        shortcut, facts = None, {}
        if promise:
            facts = {f"--{name}": str(value) for name, value in vars(promise).items() if value is not None}
        if promise and not output.finished:
            from ..agreement.run import Agreement  # It imports scipy, which takes a second.

            every_row = Reader(source, settings, output.resumed).rows()
            folder = out.resolve().parent if out and not is_stream(out) else None
            shortcut = Agreement(promise, every_row, settings, settings.device, messages, folder)
            to_close.callback(shortcut.close)
        check = partial(check_model_reads, first, source)
        run = to_close.enter_context(running(settings, reader, rows, models, output, reuse, messages, facts, check))
        if output.count_done:
            say(f"Resuming after {output.count_done:,} rows.")
        answered = shortcut.answer(run.pipeline, run.manifest.provenance, run.rows) if shortcut else stage(run)
        bar = screen.is_terminal and not piped
        deque(run.results(with_progress(answered, screen, bar, run.expected_rows, output.count_done)), maxlen=0)
    for text in shortcut.summary if shortcut else ():
        say(text)
    return _sum_up(run, say)


def _check_promise(promise: Promise, source: Source, settings: CoordinatorSettings) -> None:
    if not source.is_file:
        raise StartupError("--agreement reads the input more than once, so it needs a regular file, not a pipe")
    if not (promise.student or server_of(settings) or len(settings.models()) > 1):
        raise StartupError(NO_STAGE)
    if settings.calibration and Calibration.load(settings.calibration).decides:
        raise StartupError(DECISIONS)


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

"""`duoscore score`."""

import gc
import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic_core import to_json
from rich.console import Console

from ...protocol.calibration import Calibration
from ...protocol.checkpoints.families import detect
from ...protocol.checkpoints.folder import Contents
from ...protocol.cli.outputs import is_stream
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance
from ...protocol.requests import scores
from ...protocol.settings import RANDOM, Settings
from ..agreement.promise import DECISIONS, NO_STAGE, Promise
from ..commands.display import plain, show_reply
from ..commands.request_options import RequestOptions
from ..supervision.settings import CoordinatorSettings, server_of
from ..tables import Row, Source
from ..tables.result_tables import TABLE_SUFFIXES
from .backends import Backend, backend_of
from .outputs import Output, Stream, output_for
from .reader import Reader
from .run import Answered, Run, running
from .store import only_read

# The formats that answer no questions, and what to ask of them.
_KINDS = {
    "classifier": "--kind classify or --kind rerank",
    "cross-encoder": "--kind rerank or --kind classify",
    "qwen3-reranker": "--kind rerank",
    "embedding": "--kind embed",
}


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
        output = output_for(out, [*source.inputs(settings), *only_read(reuse, out)], overwrite, resume)
    elif sys.stdout.isatty():
        screen = Console(file=sys.__stdout__, highlight=False)
        output = Output(
            lambda row, result: screen.print(show_reply(row.number, row.line, to_json(result), screen.width))
        )
    else:
        output = Stream(sys.stdout.buffer)
    # JSON lines that are piped to another program may well end on this terminal, across a progress bar.
    if messages.is_terminal and (is_stream(out) if out else not (sys.stdout.isatty() or sys.stdout.seekable())):
        screen = Console(quiet=True)
    reader = Reader(source, settings, output.resumed)
    first = next(rows := reader.rows(note=partial(say, style="dim")))
    rows, models = itertools.chain([first], rows), backend(settings, messages, source.options)
    facts = {f"--{name}": str(value) for name, value in vars(promise).items() if value is not None} if promise else {}
    with ExitStack() as to_close:
        shortcut, check = None, partial(_check_model_reads, first, source)
        if promise and not output.finished:
            from ..agreement.run import Agreement  # It imports scipy, which takes a second.

            folder = out.resolve().parent if out and not is_stream(out) else None
            shortcut = Agreement(promise, reader.source.rows(settings), settings, settings.device, messages, folder)
            to_close.enter_context(closing(shortcut))
        run = to_close.enter_context(running(settings, reader, rows, models, output, reuse, messages, facts, check))
        answered = shortcut.answer(run.pipeline, run.manifest.provenance, run.rows) if shortcut else stage(run)
        deque(run.results(answered, bar=screen), maxlen=0)
    for text in (*(shortcut.summary if shortcut else ()), *run.summary()):
        say(text)
    return _sum_up(run, say)


def with_implied_kind(source: Source, settings: Settings, out: Path | None) -> Source:
    """Adds `--kind` for a table without questions, if the target can do only one thing with it.

    The first row is read to tell a table from a file of requests, so a pipe is left as it is.
    """
    options, target = source.options, settings.target
    is_open = target and not target.startswith(RANDOM) and not source.is_table and source.is_file
    if target and is_open and not _holds_requests(source, settings):
        contents = Contents.of(target)
        format, labels = settings.target_format or detect(contents, overridden=False), contents.config.get("id2label")
        # A classifier with a single label may be a reranker.
        count = len(labels) if isinstance(labels, dict) else contents.config.get("num_labels")
        kind = "embed" if format == "embedding" else "classify" if format == "classifier" and count != 1 else None
        options = options.with_kind(kind, settings)
    if options.kind == "embed" and out and out.suffix.lower() in TABLE_SUFFIXES:
        # A table's writer takes either encoding, and this one is several times faster.
        options = options.with_kind(None, settings, encoding_format="base64")
    return replace(source, options=options)


def _holds_requests(source: Source, settings: Settings) -> bool:
    with suppress(StartupError):  # A table raises, for want of questions.
        first = next(source.rows(settings))
        return bool(first.error or (first.fields or {}).keys() & {"_kind", "questions"})
    return False


def _check_model_reads(first: Row, source: Source, provenance: Provenance) -> None:
    """Stops a run in which the target would refuse every row."""
    asks_k = first.fields is not None and scores(first.fields) and first.fields.get("_kind") != "single_u"
    if (model := provenance.K).format in _KINDS and not source.options.kind and (source.questions or asks_k):
        advice = " in place of --questions" if source.questions else ", or give each row a `_kind`"
        raise StartupError(f"{model.name} answers no questions; pass {_KINDS[model.format]}{advice}")


def _check_promise(promise: Promise, source: Source, settings: CoordinatorSettings) -> None:
    if not source.is_file:
        raise StartupError("--agreement reads the input more than once, so it needs a regular file, not a pipe")
    if not (promise.student or server_of(settings) or len(settings.models()) > 1):
        raise StartupError(NO_STAGE)
    if settings.calibration and Calibration.load(settings.calibration).decides:
        raise StartupError(DECISIONS)


def _sum_up(run: Run, say: Callable[..., None]) -> int:
    tally, before = run.output.finished or run.tally, run.output.count_done
    scored = tally.rows - tally.failed
    if tally.warned.replies:
        say(tally.warned.summary(), "yellow")
    for question, count in tally.order_decided.items():
        say(f"Swapping changed the answer to {question!r} in {count:,} of {scored:,} rows ({count / scored:.0%}).")
    total = f"Scored {scored:,} of {tally.rows:,} requests"
    total += f", the last {tally.rows - before:,} in {run.seconds:.1f} s." if before else f" in {run.seconds:.1f} s."
    if tally.failed:
        total += f" {tally.failed:,} failed, the first on {tally.first_failure}"
    say(total, "red" if tally.failed else "")
    return 1 if tally.failed else 0

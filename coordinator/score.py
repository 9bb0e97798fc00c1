"""`duoscore score`: a file of requests through a supervised worker."""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from ..protocol.errors import StartupError
from ..protocol.link import error_of
from ..protocol.read_ahead import WINDOW_BYTES, WINDOW_LINES, read_ahead
from . import files
from .display import plain, show_models, show_reply
from .isolation import fetch_models
from .local import Coordinator
from .settings import CoordinatorSettings


def start(settings: CoordinatorSettings, messages: Console) -> Coordinator:
    fetch_models(settings)  # Before the spinner, since a download draws bars of its own.
    with messages.status(plain(f"Loading {' and '.join(model.name for model in settings.models())}")):
        duo = Coordinator(**settings.model_dump())
    if messages.is_terminal and duo.ready:
        messages.print(show_models(duo.ready))
    return duo


def score_file(settings: CoordinatorSettings, path: Path, out: Path | None, overwrite: bool) -> int:
    """Returns the exit status: 0, or 1 if any row failed."""
    if out:
        files.check_output(out, [path], overwrite)
    lines = ((row.number, row.line) for row in files.read_requests(path, settings))
    # Reading ahead is what bounds a file's queue, and no row may be refused for want of room.
    room = {"max_queue": 2 * WINDOW_LINES, "max_queue_bytes": 2 * (WINDOW_BYTES + settings.max_line_bytes)}
    messages = Console(stderr=True, highlight=False)
    with start(settings.model_copy(update=room), messages) as duo:
        stdout = nullcontext(None if sys.stdout.isatty() else sys.stdout.buffer)
        try:
            with out.open("wb") if out else stdout as results:
                rows = read_ahead(lines, duo.submit)
                replies = ((number, line, reply.result()) for number, line, reply in rows)
                return _report(replies, results, path.stat().st_size if path.is_file() else 0, messages)
        except KeyboardInterrupt:
            if out:
                messages.print(plain(f"Stopped: {out} holds only the first replies."))
            raise
        except BrokenPipeError:
            raise  # As with `| head`, which typer ends quietly.
        except OSError as error:
            raise StartupError(f"stopped before the end: {error.strerror}") from None


def _report(
    replies: Iterator[tuple[int, bytes, bytes]], results: IO[bytes] | None, size: int, messages: Console
) -> int:
    """Writes each reply to `results`, or else draws it, then the summary."""
    screen = messages if results else Console(highlight=False)
    # JSON lines that are piped to another program may well end on this terminal, across the bar.
    hidden = not screen.is_terminal or (results is not None and not results.seekable())
    columns = "{task.description}", BarColumn(), TimeRemainingColumn()
    count, failed, first_failure, since = 0, 0, "", time.monotonic()
    with Progress(*columns, console=screen, transient=True, disable=hidden, redirect_stdout=False) as progress:
        task = progress.add_task("Scoring", total=size or None)
        for number, line, reply in replies:
            count += 1
            if error := error_of(reply):
                failed += 1
                first_failure = first_failure or f"line {number}: {error}"
            if results:
                results.write(b'%s,"line":%d}\n' % (reply[:-1], number) if error else reply + b"\n")
                results.flush()
            else:
                screen.print(show_reply(number, line, reply, screen.width))
            progress.update(task, advance=len(line) + 1, description=f"Scored {count:,}")
    summary = f"Scored {count - failed:,} of {count:,} requests in {time.monotonic() - since:.1f} s."
    if failed:
        summary += f" {failed:,} failed, the first on {first_failure}"
    messages.print(plain(summary, "red" if failed else ""), soft_wrap=True)
    return 1 if failed else 0

"""How far a run is: a bar on a terminal, and now and then a line in a log."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress

from ...protocol.errors import StartupError

_LOG_EVERY_S = 30


def pace(done: int, total: int | None, rate: float) -> str:
    text = f"Scored {done:,}" + (f" of {total:,}" if total else "") + f", {rate:,.{0 if rate >= 100 else 1}f} a second"
    return text + (f", {timedelta(seconds=round(max(0, total - done) / rate))} left" if total and rate else "")


@contextmanager
def progress(
    console: Console, bar: bool, before: int, records: Callable[[], Iterable[object]] | None
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows done, of which an earlier run did `before`.

    `records` reads the input once more, to count its rows.
    """
    total: int | None = None
    ended = threading.Event()
    since = logged = time.monotonic()

    def count_aside() -> None:
        nonlocal total
        with suppress(StartupError):  # The run meets it too, in its turn.
            total = sum(1 for _ in itertools.takewhile(lambda _: not ended.is_set(), records() if records else ()))

    def update(done: int) -> None:
        nonlocal logged
        now = time.monotonic()
        if bar or (not console.is_terminal and now - logged >= _LOG_EVERY_S):
            text, logged = pace(done, total, (done - before) / max(now - since, 1e-3)), now
            if bar:
                shown.update(task, completed=done, total=total, description=text)
            else:
                console.print(text, soft_wrap=True)

    # Counting a large file takes seconds, for which the first rows need not wait.
    counting = threading.Thread(target=count_aside, name="count", daemon=True)
    counting.start()
    columns = BarColumn(20), "{task.description}"
    with Progress(*columns, console=console, transient=True, disable=not bar, redirect_stdout=False) as shown:
        task = shown.add_task("Scoring", total=None)
        try:
            yield update
        finally:
            # A thread that is still inside pyarrow when the interpreter exits can abort the process.
            ended.set()
            counting.join()

"""How far a run is: a bar on a terminal, and now and then a line in a log."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress

Item = TypeVar("Item")

_DRAW_EVERY_S, _LOG_EVERY_S = 0.1, 30


def pace(done: int, total: int | None, rate: float, verb: str = "Scored") -> str:
    text = f"{verb} {done:,}" + (f" of {total:,}" if total else "") + f", {rate:,.{0 if rate >= 100 else 1}f} a second"
    return text + (f", {timedelta(seconds=round(max(0, total - done) / rate))} left" if total and rate else "")


def with_progress(
    items: Iterable[Item],
    console: Console,
    bar: bool,
    total: Callable[[], int | None],
    before: int = 0,
    verb: str = "Scored",
) -> Iterator[Item]:
    """The same items. An earlier run did `before` more. `total` is called only when there is something to show."""
    every_s = _DRAW_EVERY_S if bar else float("inf") if console.is_terminal else _LOG_EVERY_S
    since = shown = time.monotonic()
    columns = BarColumn(20), "{task.description}"
    with Progress(*columns, console=console, transient=True, disable=not bar, redirect_stdout=False) as progress:
        task = progress.add_task("Scoring", total=None)
        for count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - shown >= every_s:
                done, expected, shown = before + count, total(), now
                text = pace(done, expected and max(expected, done), count / max(now - since, 1e-3), verb)
                if bar:
                    progress.update(task, completed=done, total=expected, description=text)
                else:
                    console.print(text, soft_wrap=True)

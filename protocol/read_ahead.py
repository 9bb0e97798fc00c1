"""Reading an input ahead of its consumer, in flat memory."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

# Enough to fill a running batch of short rows and the next, and little enough that any file takes flat memory.
READ_AHEAD_LINES = 1024
# What one caller keeps in flight at a service, whose queue it shares with others.
WINDOW_LINES = 256
WINDOW_BYTES = 64 * 2**20
_BATCH_ITEMS, _BATCH_BYTES = 256, 2**22
# How long a busy consumer waits for a pipe, before it sees to its other work.
_PATIENCE_S = 0.002

Item = TypeVar("Item")


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """A few hundred items at a time, or fewer if they are large."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _BATCH_ITEMS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def arrivals(
    items: Iterable[Item],
    size_of: Callable[[Item], int],
    busy: Callable[[], bool] = lambda: False,
    until: Future[Any] | None = None,
) -> Iterator[list[Item]]:
    """Batches of what a thread has read so far, up to a window ahead. So no item waits for the next line of a pipe.

    While the consumer is `busy`, it gets an empty batch now and then. Once `until` is done, the input counts as ended.
    """
    waiting, ends, changed = deque[Item](), list[Exception | None](), threading.Condition()
    count = size = 0

    def end(error: Exception | None) -> None:
        with changed:
            ends.append(error)
            changed.notify_all()

    def read() -> None:
        nonlocal count, size
        try:
            for item in itertools.takewhile(lambda _: not ends, items):
                with changed:
                    waiting.append(item)
                    count, size = count + 1, size + size_of(item)
                    changed.notify_all()
                    while count >= READ_AHEAD_LINES or size >= WINDOW_BYTES:
                        changed.wait()
            end(None)
        except Exception as error:
            end(error)

    if until:
        until.add_done_callback(lambda _: end(None))
    threading.Thread(target=read, name="read-ahead", daemon=True).start()
    while not ends or waiting:
        with changed:
            changed.wait_for(lambda: waiting or ends, _PATIENCE_S if busy() else None)
            batch = next(batches((waiting.popleft() for _ in range(len(waiting))), size_of), [])
        yield batch
        with changed:
            count, size = count - len(batch), size - sum(map(size_of, batch))
            changed.notify_all()
    if ends[0]:
        raise ends[0]


def read_ahead(
    lines: Iterable[tuple[int, bytes]], submit: Callable[[bytes], Item], until: Future[Any] | None = None
) -> Iterator[tuple[int, bytes, Item]]:
    """Each numbered line with what `submit` returned for it. Lines are submitted as they arrive."""
    submitted = ((number, line, submit(line)) for number, line in lines)
    return itertools.chain.from_iterable(arrivals(submitted, lambda each: len(each[1]), until=until))

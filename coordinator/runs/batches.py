"""Taking items a few hundred at a time, so that one query of a store serves them all."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")

_MOST_ITEMS, _MOST_BYTES = 256, 2**22
# A pipe's reader holds this many items, each of which may be large.
_READ_AHEAD = 16
# How long a busy consumer waits for a pipe, before it sees to its other work.
_PATIENCE_S = 0.002


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _MOST_ITEMS or size >= _MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def arrivals(items: Iterable[Item], busy: Callable[[], bool]) -> Iterator[list[Item]]:
    """Batches of what a pipe has brought so far. While the consumer is `busy`, it gets an empty one now and then."""
    arrived: queue.Queue[list[Item] | Exception | None] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for item in items:
                arrived.put([item])
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, name="pipe", daemon=True).start()
    while True:
        batch = []
        with suppress(queue.Empty):
            batch = arrived.get(timeout=_PATIENCE_S if busy() else None)
        if batch is None:
            return
        if isinstance(batch, Exception):
            raise batch
        yield batch

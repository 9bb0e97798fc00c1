"""The one way to keep many requests in flight, and to take their replies in order."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from ...protocol.errors import Overloaded
from ...protocol.link.frames import error_of
from ...protocol.read_ahead import WINDOW_BYTES, WINDOW_LINES

Submit = Callable[[bytes], Future[bytes]]
Item = TypeVar("Item")

# Items that need no request wait their turn too. With room for many, the few requests among them still fill a batch.
_ITEMS_PER_LINE = 8


class Window(Generic[Item]):
    """A queue of items, each with the request lines that it waits for. Leaving the block drops those requests."""

    def __init__(self, submit: Submit, most_lines: int = WINDOW_LINES) -> None:
        self._submit, self._most_lines = submit, most_lines
        self._items: deque[tuple[Item, Sequence[bytes], list[Future[bytes]], int]] = deque()
        self._lines = self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _item, _lines, replies, _size in self._items:
            for reply in replies:
                reply.cancel()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item, lines: Sequence[bytes], size: int) -> None:
        """Sends the lines. `size` is about how many bytes the item and its lines hold."""
        self._items.append((item, lines, list(map(self._submit, lines)), size))
        self._lines += len(lines)
        self._bytes += size

    @property
    def full(self) -> bool:
        most = self._most_lines
        return self._lines >= most or self._bytes >= WINDOW_BYTES or len(self._items) >= most * _ITEMS_PER_LINE

    @property
    def ready(self) -> bool:
        """Whether the oldest item has all its replies."""
        return bool(self._items) and all(map(Future.done, self._items[0][2]))

    def take(self) -> tuple[Item, list[bytes]]:
        """Waits for the oldest item's replies. A line that met a full queue is sent again until it is admitted."""
        _, lines, replies, _ = self._items[0]
        for place, line in enumerate(lines):
            pauses = _pauses()
            while isinstance(error_of(replies[place].result()), Overloaded):
                time.sleep(next(pauses))
                replies[place] = self._submit(line)
        return self._pop()

    async def atake(self) -> tuple[Item, list[bytes]]:
        _, lines, replies, _ = self._items[0]
        for place, line in enumerate(lines):
            pauses = _pauses()
            while isinstance(error_of(await asyncio.wrap_future(replies[place])), Overloaded):
                await asyncio.sleep(next(pauses))
                replies[place] = self._submit(line)
        return self._pop()

    def _pop(self) -> tuple[Item, list[bytes]]:
        item, lines, replies, size = self._items.popleft()
        self._lines -= len(lines)
        self._bytes -= size
        return item, list(map(Future.result, replies))


def _pauses() -> Iterator[float]:
    """Seconds between tries at a full queue."""
    return itertools.chain([0, 0.01, 0.05], itertools.repeat(0.25))

"""The one way to keep many requests in flight, and to take their replies in order."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from ...protocol.errors import Overloaded
from ...protocol.link.frames import error_of
from ...protocol.read_ahead import WINDOW_BYTES, WINDOW_LINES

Submit = Callable[[bytes], Future[bytes]]
Item = TypeVar("Item")

# Items that need no request wait their turn too. With room for many, the few requests among them still fill a batch.
_ITEMS_PER_LINE = 8
# Between tries at a full queue.
_FIRST_PAUSES_S, _PAUSE_S = (0, 0, 0.01, 0.05), 0.25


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
        self._lines, self._bytes = self._lines + len(lines), self._bytes + size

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
        pauses = iter(_FIRST_PAUSES_S)
        while not (taken := self._pop(list(map(Future.result, self._items[0][2])))):
            time.sleep(next(pauses, _PAUSE_S))
        return taken

    async def atake(self) -> tuple[Item, list[bytes]]:
        pauses = iter(_FIRST_PAUSES_S)
        while not (taken := self._pop([await asyncio.wrap_future(reply) for reply in self._items[0][2]])):
            await asyncio.sleep(next(pauses, _PAUSE_S))
        return taken

    def _pop(self, replies: list[bytes]) -> tuple[Item, list[bytes]] | None:
        """The oldest item with these replies, unless one of its lines has to be sent again."""
        item, lines, futures, size = self._items[0]
        for place, reply in enumerate(replies):
            if isinstance(error_of(reply), Overloaded):
                futures[place] = self._submit(lines[place])
                return None
        self._items.popleft()
        self._lines, self._bytes = self._lines - len(lines), self._bytes - size
        return item, replies


def ask(submit: Submit, line: bytes) -> bytes:
    """The reply to one line, once the queue has admitted it."""
    with Window[None](submit) as window:
        window.add(None, [line], 0)
        return window.take()[1][0]

"""The replies to many rows, in the rows' order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future

from ...protocol.link.frames import refusal
from ...protocol.read_ahead import WINDOW_LINES, read_ahead
from ...protocol.settings import Limits
from ..tables import Row

Replies = Iterator[tuple[Row, bytes]]
Submit = Callable[[bytes], Future[bytes]]


def windowed(submit: Submit) -> Submit:
    """For a queue that others share: waits before it sends a request, while a whole window is unanswered."""
    room = threading.Semaphore(WINDOW_LINES)

    def send(line: bytes) -> Future[bytes]:
        room.acquire()
        reply = submit(line)
        reply.add_done_callback(lambda _: room.release())
        return reply

    return send


def replies_to(
    rows: Iterable[Row],
    limits: Limits,
    submit: Submit,
    result: Callable[[bytes, Future[bytes]], bytes],
) -> Generator[tuple[Row, bytes], None, None]:
    """`result` waits for the reply to a line that was submitted.

    Closing the generator drops the requests that are in flight.
    """
    waiting: deque[tuple[Row, list[tuple[bytes, Future[bytes]]]]] = deque()
    closed = threading.Event()

    def lines() -> Iterator[tuple[int, bytes]]:
        for row in rows:
            if closed.is_set():
                return
            asked = [] if row.error else [row.line, row.swapped.line] if row.swapped else [row.line]
            waiting.append((row, [(line, submit(line)) for line in asked]))
            yield row.number, row.line

    try:
        for _ in read_ahead(lines(), lambda _: None):
            row, coming = waiting.popleft()
            if row.error:
                yield row, refusal(row.error, row.line, limits)
            else:
                replies = [result(*each) for each in coming]
                yield row, row.swapped.swap.averaged(*replies) if row.swapped else replies[0]
    finally:
        closed.set()
        while waiting:
            for _, reply in waiting.popleft()[1]:
                reply.cancel()

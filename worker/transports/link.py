"""The worker's end of the unordered link: to its coordinator, or under `--bind` to any ZMQ client."""

import asyncio
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ...protocol.errors import WorkerLost
from ...protocol.link.backlog import Backlog
from ...protocol.link.frames import CANCEL, PING, FrameReader, OnMessage, Pong, caller_of, frame
from ...protocol.link.router import Router
from ...protocol.link.sockets import Dealer
from ...protocol.replies import Stats
from ...protocol.settings import Settings
from .process import Output, abort, describe, load


class _Link:
    """Loads the models, and answers each message through `send`, which any thread may call."""

    def __init__(self, settings: Settings, output: Output, send: OnMessage, on_fault: Callable[[Any], object]) -> None:
        self._settings, self._send, self.service = settings, send, load(settings, output, on_fault)
        # The service lets go of a job once it is answered.
        self.jobs = WeakValueDictionary[int, Any]()

    def receive(self, tag: int, body: bytes) -> None:
        if body == PING:
            self._send(tag, self.pong(self.service.stats()).line())
        elif body != CANCEL:
            answer = partial(self._send, tag)
            self.jobs[tag] = self.service.submit(body, answer, answer, caller_of(tag))
        elif job := self.jobs.get(tag):
            job.cancel()

    def pong(self, stats: Stats | None = None) -> Pong:
        ready, stalled_s = self.service.ready, self.service.stalled_s()
        return Pong(worker=ready, max_line_bytes=self._settings.max_line_bytes, stalled_s=stalled_s, stats=stats)


def serve_coordinator(settings: Settings, output: Output, endpoint: str | None) -> None:
    """Until stdin ends. A fault ends the process at once, since a coordinator tries again what is left unanswered."""

    async def over_zmq(endpoint: str) -> None:
        loop = asyncio.get_running_loop()
        dealer = Dealer(endpoint, lambda tag, body: link.receive(tag, body), lambda _: None, bind=True)
        link = _Link(settings, output, partial(loop.call_soon_threadsafe, dealer.send), abort)
        loop.add_reader(0, os._exit, 0)
        await loop.create_future()

    if endpoint:
        return asyncio.run(over_zmq(endpoint))
    unwritten, writing, wanted = deque[bytes](), threading.Lock(), threading.Event()

    def write() -> None:
        with writing:
            output.write(b"".join(unwritten.popleft() for _ in range(len(unwritten))))

    def write_when_wanted() -> None:
        while wanted.wait():
            wanted.clear()
            write()

    def send(tag: int, line: bytes) -> None:
        unwritten.append(frame(tag, line))
        if len(link.jobs) > 1:
            wanted.set()  # Other jobs must not wait for a full pipe, and many replies then make one write.
        else:
            write()

    link, reader = _Link(settings, output, send, abort), FrameReader()
    threading.Thread(target=write_when_wanted, daemon=True).start()
    while data := os.read(0, 2**16):
        for tag, body in reader.feed(data):
            link.receive(tag, body)
    os._exit(0)  # The coordinator has gone, and nobody is left to answer.


async def serve_clients(settings: Settings, output: Output, endpoint: str, keys: Path | None, insecure: bool) -> None:
    """Runs until SIGTERM or SIGINT, then answers what it has. A second signal ends it at once."""
    loop, backlog, stop, faults = asyncio.get_running_loop(), Backlog(settings), asyncio.Event(), []

    def on_fault(error: BaseException) -> None:
        backlog.close(WorkerLost(describe(error)))
        faults.append(error)
        stop.set()

    # Binding comes first, so that a bad endpoint does not cost a load. The loop, and so each request, waits for that.
    router = Router(endpoint, backlog.submit, lambda: link.pong(), settings, keys, insecure)
    try:
        send = partial(loop.call_soon_threadsafe, backlog.on_reply)
        link = _Link(settings, output, send, lambda error: loop.call_soon_threadsafe(on_fault, error))
        backlog.attach(link.receive)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        print(f"duoscore: listening on {router.endpoint}", flush=True)
        await stop.wait()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, os._exit, 128 + number)
        await backlog.drain(None)
    finally:
        await router.close()
    if faults:
        abort(faults[0])
    link.service.close()

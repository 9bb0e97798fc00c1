"""The link to a coordinator, as frames on stdin and stdout."""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ...protocol.link.frames import CANCEL, PING, FrameReader, Pong, caller_of, frame
from ...protocol.settings import Settings
from .process import Output, abort


def serve(settings: Settings, output: Output) -> None:
    from ..service import Service

    service = Service(settings, abort)
    output.write(service.ready.line() + b"\n")
    cancels: dict[int, Callable[[], object]] = {}
    filing = threading.RLock()  # A reply may be ready before `submit` returns.
    frames: SimpleQueue[bytes] = SimpleQueue()

    def send(tag: int, line: bytes) -> None:
        frames.put(frame(tag, line))

    def write() -> None:
        """The engine must not wait for a full pipe, and one write for many replies wakes the coordinator once."""
        while True:
            output.write(b"".join([frames.get(), *(frames.get() for _ in range(frames.qsize()))]))

    def reply(tag: int, line: bytes) -> None:
        with filing:
            cancels.pop(tag, None)
        send(tag, line)

    threading.Thread(target=write, daemon=True).start()
    reader = FrameReader()
    while data := os.read(0, 2**16):
        for tag, body in reader.feed(data):
            if body == PING:
                pong = Pong(
                    worker=service.ready,
                    max_line_bytes=settings.max_line_bytes,
                    stalled_s=service.stalled_s(),
                    stats=service.stats(),
                )
                reply(tag, pong.line())
            elif body == CANCEL:
                if cancel := cancels.pop(tag, None):
                    cancel()
            else:
                with filing:
                    cancels[tag] = service.submit(body, partial(reply, tag), partial(send, tag), caller_of(tag)).cancel
    os._exit(0)  # The coordinator has gone, and nobody is left to answer.

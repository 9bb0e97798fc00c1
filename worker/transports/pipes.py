"""The link to a coordinator, as frames on stdin and stdout."""

import os
import threading
from collections.abc import Callable
from functools import partial

from ...protocol.link import CANCEL, PING, FrameReader, Pong, frame
from ...protocol.settings import Settings
from .process import Output, abort


def serve(settings: Settings, output: Output) -> None:
    from ..service import Service

    service = Service(settings, abort)
    output.write(service.ready.line() + b"\n")
    cancels: dict[int, Callable[[], object]] = {}
    filing = threading.RLock()  # A reply may be ready before `submit` returns.

    def send(tag: int, line: bytes) -> None:
        output.write(frame(tag, line))

    def reply(tag: int, line: bytes) -> None:
        with filing:
            cancels.pop(tag, None)
        send(tag, line)

    reader = FrameReader()
    while data := os.read(0, 2**16):
        for tag, body in reader.feed(data):
            if body == PING:
                pong = Pong(worker=service.ready, max_line_bytes=settings.max_line_bytes, stalled_s=service.stalled_s())
                reply(tag, pong.line())
            elif body == CANCEL:
                if cancel := cancels.pop(tag, None):
                    cancel()
            else:
                with filing:
                    cancels[tag] = service.submit(body, partial(reply, tag), partial(send, tag)).cancel
    os._exit(0)  # The coordinator has gone, and nobody is left to answer.

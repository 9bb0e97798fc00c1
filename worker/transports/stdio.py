"""JSON lines on stdin and stdout, with replies in input order."""

import os
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ...protocol.errors import WorkerLost
from ...protocol.link.frames import refusal
from ...protocol.link.lines import read_lines
from ...protocol.read_ahead import read_ahead
from ...protocol.settings import Settings
from .process import Output, abort, describe, load


def serve(settings: Settings, output: Output) -> None:
    fault: Future[Any] = Future()
    service = load(settings, output, fault.set_result)

    def submit(line: bytes) -> Future[bytes]:
        reply: Future[bytes] = Future()
        service.submit(line, reply.set_result)
        return reply

    lines = read_lines(os.fdopen(0, "rb"), settings.max_line_bytes)
    for _, line, reply in read_ahead(lines, submit, until=fault):
        wait([reply, fault], return_when=FIRST_COMPLETED)
        answer = reply.result() if reply.done() else refusal(WorkerLost(describe(fault.result())), line, settings)
        output.write(answer + b"\n")
    if fault.done():
        abort(fault.result())
    service.close()

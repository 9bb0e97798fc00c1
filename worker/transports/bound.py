"""JSON lines on a ZMQ endpoint, answered as they finish."""

import asyncio
import functools
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ...protocol.errors import Overloaded, WorkerLost
from ...protocol.link.callers import Caller, Quota
from ...protocol.link.frames import OnPartial, Pong, caller_of, refusal
from ...protocol.link.router import Router
from ...protocol.settings import Settings
from .process import Output, abort, describe

T = TypeVar("T")

MAX_QUEUE = 1024
MAX_QUEUE_BYTES = 256 * 2**20


async def serve(
    settings: Settings, output: Output, endpoint: str, curve_keys: Path | None, insecure: bool, supervised: bool
) -> None:
    """Runs until SIGTERM or SIGINT, then answers what it has."""
    loop = asyncio.get_running_loop()
    fault: asyncio.Future[BaseException] = loop.create_future()
    stop = asyncio.Event()
    owed: dict[asyncio.Future[bytes], bytes] = {}
    slots, room = Quota(MAX_QUEUE), Quota(MAX_QUEUE_BYTES)

    def submit(line: bytes, partial: OnPartial | None, tag: list[bytes], caller: Caller) -> asyncio.Future[bytes]:
        caller = caller_of(int.from_bytes(tag[-1])) if supervised else caller
        reply: asyncio.Future[bytes] = loop.create_future()
        # A coordinator keeps its own bounds.
        full = not supervised and not (slots.admits(caller) and room.admits(caller, len(line)))
        if full or stop.is_set():
            cause = "the queue is full; try again shortly" if full else "the worker is shutting down"
            reply.set_result(refusal(Overloaded(cause), line, settings))
            return reply

        def forget(_: object) -> None:
            slots.add(caller, -1)
            room.add(caller, -len(owed.pop(reply)))
            if reply.cancelled():
                job.cancel()

        settle: OnPartial = _on_loop(functools.partial(_settle, reply))
        job = service.submit(line, settle, partial and _on_loop(partial), caller)
        owed[reply] = line
        slots.add(caller)
        room.add(caller, len(line))
        reply.add_done_callback(forget)
        return reply

    def pong() -> Pong:
        return Pong(
            worker=service.ready,
            max_line_bytes=settings.max_line_bytes,
            stalled_s=service.stalled_s(),
            stats=service.stats() if supervised else None,
        )

    def on_fault(error: BaseException) -> None:
        fault.set_result(error)
        stop.set()
        for reply, line in owed.items():
            _settle(reply, refusal(WorkerLost(describe(error)), line, settings))

    # Binding comes first, so that a bad endpoint does not cost a load. The loop, and so `submit`, waits for the models.
    router = Router(endpoint, submit, pong, settings, curve_keys, insecure)
    try:
        from ..service import Service

        # A coordinator tries again what a dead worker leaves unanswered.
        service = Service(settings, abort if supervised else _on_loop(on_fault))
        output.write(service.ready.line() + b"\n")
        if supervised:
            loop.add_reader(0, os._exit, 0)
        else:
            print(f"duoscore: listening on {router.endpoint}", flush=True)
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, stop.set)
        await stop.wait()
        await asyncio.gather(*owed, return_exceptions=True)
    finally:
        await router.close()
    if fault.done():
        abort(fault.result())
    service.close()


def _on_loop(callback: Callable[[T], object]) -> Callable[[T], None]:
    """`callback`, for a thread of the service to call."""
    loop = asyncio.get_running_loop()

    def call(argument: T) -> None:
        loop.call_soon_threadsafe(callback, argument)

    return call


def _settle(reply: asyncio.Future[bytes], line: bytes) -> None:
    if not reply.done():
        reply.set_result(line)

"""`duoscore serve`: one supervisor behind its fronts."""

import asyncio
import logging
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import orjson

from ...protocol.errors import StartupError, WorkerLost
from ...protocol.link.callers import Caller
from ...protocol.link.frames import DESCRIBE, OnPartial
from ...protocol.link.router import Router
from ...protocol.replies import ErrorReply
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings
from ..supervision.supervisor import Supervisor
from .app import create_app
from .metrics import Metrics
from .server import Server, listen, url_of

log = logging.getLogger("duoscore")

_COUNT_EVERY_S = 60


@dataclass(frozen=True)
class Fronts:
    http: str | None
    zmq: str | None
    api_keys: Sequence[str]
    curve_keys: Path | None
    insecure: bool


def run(settings: CoordinatorSettings, fronts: Fronts) -> None:
    """Returns after a signal and the drain. Raises `StartupError` when no worker can be had."""
    if fronts.api_keys and fronts.zmq and not (fronts.curve_keys or fronts.insecure):
        raise StartupError("an API key guards only HTTP, so ZMQ would answer anyone; add --curve-keys (or --insecure)")
    fetch_models(settings)
    asyncio.run(_serve(settings, fronts))


async def _serve(settings: CoordinatorSettings, fronts: Fronts) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    supervisor = Supervisor(settings)
    metrics = Metrics(supervisor)
    addresses: dict[str, str | None] = {"http": None, "zmq": None}

    def submit(line: bytes, partial: OnPartial | None, _tag: list[bytes], caller: Caller) -> asyncio.Future[bytes]:
        if line == DESCRIBE:
            return asyncio.ensure_future(_description(supervisor))
        return metrics.track("zmq", supervisor.backlog.submit(line, partial=partial, caller=caller))

    # The fronts close last, so that they deliver every reply of the drain.
    async with AsyncExitStack() as open_fronts:
        try:
            if fronts.zmq:
                open_fronts.callback(asyncio.create_task(_log_zmq_counts(metrics)).cancel)
                router = Router(fronts.zmq, submit, supervisor.pong, settings, fronts.curve_keys, fronts.insecure)
                open_fronts.push_async_callback(router.close)
                addresses["zmq"] = router.endpoint
            if fronts.http:
                listener = listen(fronts.http, guarded=bool(fronts.api_keys) or fronts.insecure)
                server = Server(create_app(supervisor, metrics, fronts.api_keys))
                open_fronts.push_async_callback(_finish, server, asyncio.create_task(server.serve([listener])))
                addresses["http"] = url_of(listener)
            print(orjson.dumps(addresses).decode(), flush=True)

            await _first(supervisor.life, asyncio.create_task(signals.get()))
            if supervisor.life.done():
                supervisor.life.result()
            log.info("draining %d requests; another signal stops at once", len(supervisor.backlog))
            drained = asyncio.create_task(supervisor.backlog.drain(settings.drain_timeout_s))
            await _first(drained, asyncio.create_task(signals.get()))
        finally:
            await supervisor.stop(drain=False)


async def _log_zmq_counts(metrics: Metrics) -> None:
    """A line for each request would flood the log, so each minute with any gets one line, and so does the end."""
    logged = Counter[str]()
    while True:
        try:
            await asyncio.sleep(_COUNT_EVERY_S)
        finally:
            if new := Counter(metrics.outcomes("zmq")) - logged:
                outcomes = ", ".join(f"{count} {outcome}" for outcome, count in new.most_common())
                log.info("ZMQ requests: %d (%s)", new.total(), outcomes)
                logged += new


async def _description(supervisor: Supervisor) -> bytes:
    """The reply to `describe`."""
    try:
        description = await supervisor.describe()
    except (StartupError, OSError) as error:
        return ErrorReply.of(WorkerLost(str(error))).line()
    refusal = supervisor.backlog.refusal
    return ErrorReply.of(WorkerLost(str(refusal))).line() if refusal else description.line()


async def _first(*tasks: asyncio.Task[None]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def _finish(server: Server, serving: asyncio.Task[None]) -> None:
    server.should_exit = True
    await serving

"""`duoscore serve`: one supervisor behind its fronts."""

import asyncio
import logging
import os
import signal
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

import orjson
import uvicorn
import uvloop
from starlette.types import ASGIApp

from ...protocol.errors import StartupError, WorkerLost
from ...protocol.link.callers import Caller
from ...protocol.link.frames import DESCRIBE, OnPartial
from ...protocol.link.router import Router
from ...protocol.link.sockets import is_loopback
from ...protocol.replies import ErrorReply
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings
from ..supervision.supervisor import Supervisor
from .app import create_app
from .metrics import Metrics

log = logging.getLogger("duoscore")

_COUNT_EVERY_S = 60


class Fronts(NamedTuple):
    http: str | None
    zmq: str | None
    api_keys: Sequence[str]
    curve_keys: Path | None
    insecure: bool


def run(settings: CoordinatorSettings, fronts: Fronts) -> None:
    """Returns after a signal and the drain. Raises `StartupError` when no worker can be had."""
    if fronts.api_keys and fronts.zmq and not (fronts.curve_keys or fronts.insecure):
        raise StartupError("an API key guards only HTTP, so ZMQ would answer anyone; add --curve-keys (or --insecure)")
    # libuv aborts if one of its own descriptors takes the number of a standard stream that was closed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    fetch_models(settings)
    uvloop.run(_serve(settings, fronts))


async def _serve(settings: CoordinatorSettings, fronts: Fronts) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    supervisor = Supervisor(settings)
    metrics = Metrics(supervisor)
    addresses: dict[str, str | None] = {"http": None, "zmq": None}

    def submit(line: bytes, partial: OnPartial | None, caller: Caller) -> asyncio.Future[bytes]:
        if line == DESCRIBE:
            return asyncio.ensure_future(_description(supervisor))
        return metrics.track("zmq", supervisor.backlog.submit(line, partial, caller))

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
                server = _Server(create_app(supervisor, metrics, fronts.api_keys))
                open_fronts.push_async_callback(server.finish, asyncio.create_task(server.serve([listener])))
                addresses["http"] = url_of(listener)
            print(orjson.dumps(addresses).decode(), flush=True)

            await _first(supervisor.life, asyncio.create_task(signals.get()))
            if supervisor.life.done():
                supervisor.life.result()
            log.info("draining %d requests; another signal stops at once", supervisor.backlog.requests.used)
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
            counts = Counter({outcome: n for (front, outcome), n in metrics.requests.items() if front == "zmq"})
            if new := counts - logged:
                outcomes = ", ".join(f"{count} {outcome}" for outcome, count in new.most_common())
                log.info("ZMQ requests: %d (%s)", new.total(), outcomes)
                logged += new


async def _description(supervisor: Supervisor) -> bytes:
    """The reply to `describe`."""
    try:
        description, cause = await supervisor.describe(), supervisor.backlog.refusal
        return ErrorReply.of(WorkerLost(str(cause))).line() if cause else description.line()
    except (StartupError, OSError) as error:
        return ErrorReply.of(WorkerLost(str(error))).line()


async def _first(*tasks: asyncio.Task[None]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def listen(address: str, guarded: bool) -> socket.socket:
    """A listening socket for `HOST:PORT`, or for a bare port on loopback."""
    host, _, port = address.removeprefix("http://").rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"--http: {address} is not HOST:PORT, such as 127.0.0.1:8000")
    if not guarded and not is_loopback(host):
        raise StartupError(f"{address} is not on loopback, so it needs DUO_API_KEY or --api-key (or --insecure)")
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}; --http HOST:0 takes a free port") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_news(record: logging.LogRecord) -> bool:
    """A server may decline an upgrade, yet uvicorn warns twice at each request that offers one."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


class _Server(uvicorn.Server):
    """uvicorn, under the service's own signal handling."""

    def __init__(self, app: ASGIApp) -> None:
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        config = uvicorn.Config(
            app,
            # httptools drops the body of a request that offers `Upgrade: h2c`, as Java's HttpClient does.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients and proxies keep an idle connection, so that none reuses one as it closes.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return nullcontext()

    async def finish(self, serving: asyncio.Task[None]) -> None:
        self.should_exit = True
        await serving

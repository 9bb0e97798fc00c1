"""uvicorn, on a socket of ours and under the service's own signal handling."""

import logging
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from ...protocol.errors import StartupError
from ...protocol.link.sockets import is_loopback


def listen(address: str, guarded: bool) -> socket.socket:
    """A listening socket for `HOST:PORT`, or for a bare port on loopback."""
    host, _, port = address.removeprefix("http://").rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"--http: {address} is not HOST:PORT, such as 127.0.0.1:8000")
    if not guarded and not is_loopback(host):
        raise StartupError(f"{address} is not on loopback, so it needs DUO_API_KEY or --api-key (or --insecure)")
    try:
        listener = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}; --http HOST:0 takes a free port") from None
    # Connections inherit it. Without it a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_news(record: logging.LogRecord) -> bool:
    """A server may decline an upgrade, yet uvicorn warns twice at each request that offers one."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        super().__init__(
            uvicorn.Config(
                app,
                # httptools drops the body of a request that offers `Upgrade: h2c`, as Java's HttpClient does.
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                # Longer than clients and proxies keep an idle connection, so that none reuses one as it closes.
                timeout_keep_alive=75,
                timeout_graceful_shutdown=2,
            )
        )

    def capture_signals(self) -> AbstractContextManager[None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return nullcontext()

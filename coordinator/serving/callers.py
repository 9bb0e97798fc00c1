"""Who may call, and dropping the work of a caller who has left."""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import routes
from .failures import Failure
from .metrics import Metrics

T = TypeVar("T")

log = logging.getLogger("duoscore")

_WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`"


def client_of(request: Request) -> str | None:
    """Callers take turns by their address, since one program may open many connections."""
    return request.client.host if request.client else None


@contextmanager
def watch_caller(reply: asyncio.Future[Any], receive: Receive) -> Iterator[asyncio.Future[Message]]:
    """Cancels `reply` when the caller leaves or the block ends. The future that it gives is done at the former."""
    # Once the body is read, the only message still to come is the disconnection.
    leaving = asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: reply.cancel())
    try:
        yield leaving
    finally:
        leaving.cancel()


async def unless_caller_leaves(reply: asyncio.Future[T], request: Request) -> T:
    with watch_caller(reply, request.receive) as leaving:
        try:
            return await reply
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise


def gated(app: ASGIApp, metrics: Metrics, api_key: str | None) -> ASGIApp:
    """Checks the key before a body is read, and gives every response an id, a count and a line in the log."""

    def admits(scope: Scope) -> bool:
        if not api_key or not routes.is_api(scope["path"]):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode())

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        request_id, since, status = f"req_{secrets.token_hex(12)}", time.perf_counter(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-typesafe-request-id", request_id.encode())]
            await send(message)

        route = scope["path"] if scope["path"] in routes.ALL else "other"
        handler = app if admits(scope) else Failure.typed(401, "authentication_error", _WRONG_KEY).response(route)
        try:
            await handler(scope, receive, send_with_id)
        finally:
            metrics.responses.labels(route, status).inc()
            # No message of an error is logged, since it may quote the request.
            level = logging.INFO if routes.is_api(route) else logging.DEBUG
            log.log(level, "%s %s %d %.1f ms", request_id, route, status, (time.perf_counter() - since) * 1000)

    return gate

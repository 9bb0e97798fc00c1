"""Who may call, tracing a call, and dropping the work of a caller who has left."""

import asyncio
import hmac
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...protocol.link.callers import Caller
from .failures import Failure
from .metrics import Metrics
from .routes import MODELS, OPEN, ROUTES, problem_shape

T = TypeVar("T")

log = logging.getLogger("duoscore")

_WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
# Any other id is replaced, since it could forge a line of the log.
_REQUEST_ID = re.compile(rb"[ -~]{1,200}")


def api_keys(given: Sequence[str] | None = None) -> list[str]:
    """Those given, or else the lines of `DUO_API_KEY`."""
    return [key.strip() for key in given or os.environ.get("DUO_API_KEY", "").splitlines() if key.strip()]


def caller_of(scope: Scope, keys: Sequence[str]) -> Caller:
    """The number of the caller's key, and its address: one program may open many connections."""
    address = (scope.get("client") or [None])[0]
    if not keys or scope["path"] in OPEN:
        return 0, address
    scheme, _, given = _header(scope, b"authorization").partition(b" ")
    for number, key in enumerate(keys, 1):
        if scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode()):
            return number, address
    raise Failure(401, _WRONG_KEY, "authentication_error")


def tracing_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The caller's `x-request-id` or a new one, under OpenAI's name and System One's."""
    given = _header(scope, b"x-request-id")
    id = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}".encode()
    return [(b"x-request-id", id), (b"x-typesafe-request-id", id)]


def _header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


def gated(app: ASGIApp, metrics: Metrics, keys: Sequence[str], provenance: Callable[[], str | None]) -> ASGIApp:
    """Checks the key before a body is read, and gives every response its headers, a count and a line in the log.

    `app` finds who calls under `caller` in its scope.
    """

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        headers, since, status, path = tracing_headers(scope), time.perf_counter(), 500, scope["path"]

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                if (status := message["status"]) == 200 and (digest := provenance()):
                    headers.append((b"x-duoscore-provenance", digest.encode()))
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        try:
            scope["caller"], handler = caller_of(scope, keys), app
        except Failure as failure:
            handler = failure.response(problem_shape(path))
        try:
            await handler(scope, receive, send_with_headers)
        finally:
            route = path if path in ROUTES or path in (MODELS, *OPEN) else "other"
            metrics.responses.labels(route, status).inc()
            # No message of an error is logged, since it may quote the request.
            level = logging.INFO if route in ROUTES or route == MODELS else logging.DEBUG
            log.log(
                level, "%s %s %d %.1f ms", headers[0][1].decode(), route, status, 1e3 * (time.perf_counter() - since)
            )

    return gate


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


async def unless_caller_leaves(reply: asyncio.Future[T], receive: Receive) -> T:
    with watch_caller(reply, receive) as leaving:
        try:
            return await reply
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            raise

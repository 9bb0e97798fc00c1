"""The routes, and the gate in front of them."""

import asyncio
import datetime
import hmac
import logging
import secrets
import time
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...protocol.link import error_of
from ...protocol.replies import Ready, Record
from ..metrics import Metrics
from ..supervisor import Supervisor
from .bodies import Bodies
from .failures import Failure
from .systemone import (
    MODELS,
    ModelCard,
    Models,
    Problem,
    SystemOneResponse,
    read_request,
    request_schema,
    response_body,
)

log = logging.getLogger("duoscore")

# A larger body is parsed in a thread, so that other callers and the watchdog go on.
_INLINE_BYTES = 2**16
_CALLER_LEFT = 499
_WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
_ROUTES = ("/v1/systemone", "/v1/models", "/health", "/ready", "/metrics")


class Health(Record):
    alive: bool = True


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem} for status in statuses}


def create_app(supervisor: Supervisor, metrics: Metrics, api_key: str | None) -> ASGIApp:
    app = FastAPI(title="duoscore", version="1", redoc_url=None)
    settings, bodies = supervisor.settings, Bodies(supervisor.settings)
    parser = asyncio.Lock()
    body_schema, components = request_schema()
    guarded = {"security": [{"key": []}]} if api_key else {}
    pair = " and ".join(PurePath(model.name).name for model in settings.models())
    today = datetime.date.today().isoformat()

    def worker() -> Ready:
        if not supervisor.worker or supervisor.backlog.refusal:
            raise Failure.typed(503, "not_ready", str(supervisor.backlog.refusal or "the worker is loading"))
        return supervisor.worker

    @app.exception_handler(Failure)
    async def _(_request: Request, failure: Failure) -> Response:
        return failure.response()

    # The body is read by hand: FastAPI's reader knows neither zstd nor a size limit, and lets NaN through.
    @app.post(
        "/v1/systemone",
        response_model=SystemOneResponse,
        responses=_problems(400, 401, 408, 413, 415, 422, 429, 503, 504),
        openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": body_schema}}}}
        | guarded,
    )
    async def system_one(request: Request) -> Response:
        """Answers questions about a state."""
        async with bodies.read(request) as body:
            if len(body) <= _INLINE_BYTES:
                fields = read_request(body, settings)
            else:
                async with parser:
                    fields = await asyncio.to_thread(read_request, body, settings)
        worker()
        reply = metrics.track("http", supervisor.backlog.submit(body, fields))
        opinions = fields.get("opinions", False)
        del fields  # Decoded, a body can take many times the bytes that the queue counts.
        line = await _unless_caller_leaves(reply, request)
        if error := error_of(line):
            raise Failure.of(error)
        return Response(response_body(line, opinions), media_type="application/json")

    @app.get("/v1/models", responses=_problems(401), openapi_extra=guarded)
    async def models() -> Models:
        """The names that `model` takes. Both mean the loaded pair, and the date is that of loading."""
        return Models(models=[ModelCard(name=name, description=pair, release_date=today) for name in MODELS])

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Health:
        """The coordinator lives."""
        return Health()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", responses=_problems(503))
    async def ready() -> Ready:
        """A worker answers. The body is its ready line."""
        return worker()

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    schema = app.openapi()
    schema["components"]["schemas"] |= components
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """Scoring needs none of FastAPI's layers, so it does not pay for them."""
        if (scope["method"], scope["path"]) != ("POST", "/v1/systemone"):
            return await app(scope, receive, send)
        try:
            response = await system_one(Request(scope, receive))
        except Failure as failure:
            response = failure.response()
        except ClientDisconnect:
            response = Response(status_code=_CALLER_LEFT)
        await response(scope, receive, send)

    return _gate(route, metrics, api_key)


async def _unless_caller_leaves(reply: asyncio.Future[bytes], request: Request) -> bytes:
    # Once the body is read, the only message still to come is the disconnection.
    leaving = asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: reply.cancel())
    try:
        return await reply
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()


def _gate(app: ASGIApp, metrics: Metrics, api_key: str | None) -> ASGIApp:
    """Checks the key before a body is read, and gives every response an id, a count and a line in the log."""

    def admits(scope: Scope) -> bool:
        if not api_key or not scope["path"].startswith("/v1/"):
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

        route = scope["path"] if scope["path"] in _ROUTES else "other"
        handler = app if admits(scope) else Failure.typed(401, "authentication_error", _WRONG_KEY).response()
        try:
            await handler(scope, receive, send_with_id)
        finally:
            metrics.responses.labels(route, status).inc()
            # No message of an error is logged, since it may quote the request.
            level = logging.INFO if route.startswith("/v1/") else logging.DEBUG
            log.log(level, "%s %s %d %.1f ms", request_id, route, status, (time.perf_counter() - since) * 1000)

    return gate

"""The HTTP app: the routes to the models from their table, and those about the service."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...protocol.errors import StartupError
from ...protocol.replies import Ready, Record
from ...protocol.requests import Validator
from ..supervision.supervisor import Supervisor
from .answering import Answering
from .bodies import Bodies, Exchange
from .callers import caller_of, tracing_headers
from .failures import Failure, OpenAIProblem, Problem, ProblemShape
from .generation import GenerationBody
from .metrics import Metrics
from .models import Models, OpenAIModel, check_served
from .routes import MODELS, OPEN, ROUTES, problem_shape

log = logging.getLogger("duoscore")

CALLER_LEFT = 499
# Many callers send their next request at once, and it should reach the worker before the log is written.
_LOG_DELAY_S = 0.005


class Health(Record):
    alive: bool = True


def create_app(supervisor: Supervisor, metrics: Metrics, keys: Sequence[str]) -> ASGIApp:
    """It checks the key before a body is read, and gives every response its headers, a count and a line in the log."""
    others, bodies = _described(supervisor, metrics, keys), Bodies(supervisor.settings)
    validator = Validator(supervisor.settings, closed=True, remembered=32)

    @lru_cache(1)
    def provenance(_pid: int) -> asyncio.Task[list[tuple[bytes, bytes]]]:
        """Once for each worker, since the models' files may have been replaced before a restart."""
        return asyncio.create_task(_provenance_header(supervisor))

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        """The models' routes go past FastAPI, whose reader has no size limit and lets NaN through."""
        caller = caller_of(scope, keys)
        if not (scope["method"] == "POST" and (route := ROUTES.get(scope["path"]))):
            return await others(scope, receive, send)
        with Exchange(bodies, Request(scope, receive), caller) as exchange:
            call = await exchange.parse(await exchange.receive(), partial(route.body.read, known=validator))
            _worker(supervisor)
            await Answering(call, exchange, supervisor.backlog, partial(metrics.track, route.front)).respond(send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers, since, status, path = tracing_headers(scope), time.perf_counter(), 500, scope["path"]

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                if (status := message["status"]) == 200 and path in ROUTES:
                    headers.extend(await asyncio.shield(provenance(supervisor.latest.pid)))
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        try:
            await answer(scope, receive, send_with_headers)
        except Failure as failure:
            await failure.response(problem_shape(path))(scope, receive, send_with_headers)
        except ClientDisconnect:
            await Response(status_code=CALLER_LEFT)(scope, receive, send_with_headers)
        except TimeoutError:
            pass  # The caller has stopped reading, and the server hangs up.
        finally:
            route = path if path in ROUTES or path in (MODELS, *OPEN) else "other"
            metrics.responses[route, str(status)] += 1
            # No message of an error is logged, since it may quote the request.
            level = logging.INFO if route in ROUTES or route == MODELS else logging.DEBUG
            entry = headers[0][1].decode(), route, status, 1e3 * (time.perf_counter() - since)
            asyncio.get_running_loop().call_later(_LOG_DELAY_S, log.log, level, "%s %s %d %.1f ms", *entry)

    return app


async def _provenance_header(supervisor: Supervisor) -> list[tuple[bytes, bytes]]:
    try:
        return [(b"x-duoscore-provenance", (await supervisor.describe()).provenance.digest.encode())]
    except (StartupError, OSError) as error:
        log.warning("responses lack x-duoscore-provenance: %s", error)
        return []


def _worker(supervisor: Supervisor) -> Ready:
    if not supervisor.worker or supervisor.backlog.refusal:
        raise Failure(503, str(supervisor.backlog.refusal or "the worker is loading"), "not_ready")
    return supervisor.worker


def _problems(shape: ProblemShape, *statuses: int) -> dict[int | str, dict[str, Any]]:
    return {shape.STATUSES.get(status, status): {"model": shape} for status in statuses}


def _described(supervisor: Supervisor, metrics: Metrics, keys: Sequence[str]) -> FastAPI:
    """Serves the routes about the service, and the schema of all routes."""
    app, models = FastAPI(title="duoscore", version="1", redoc_url=None), Models.of(supervisor.settings)
    guarded, components = {"security": [{"key": []}]} if keys else {}, {}

    for path, route in ROUTES.items():
        schema, more = route.body.openapi()
        components |= more
        responses = _problems(route.body.PROBLEM, 400, 401, 404, 408, 413, 415, 422, 429, 503, 504)
        if issubclass(route.body, GenerationBody):
            responses[200] = {"content": {"text/event-stream": {}}}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        described = {"name": route.front, "summary": route.summary, "openapi_extra": body | guarded}
        app.post(path, response_model=route.response, responses=responses, **described)(lambda: None)

    @app.exception_handler(Failure)
    async def _(request: Request, failure: Failure) -> Response:
        return failure.response(problem_shape(request.url.path))

    @app.get(MODELS, responses=_problems(Problem, 401), openapi_extra=guarded)
    async def list_models() -> Models:
        """The names that `model` takes."""
        return models

    @app.get(MODELS + "/{name:path}", responses=_problems(OpenAIProblem, 401, 404), openapi_extra=guarded)
    async def retrieve_model(name: str) -> OpenAIModel:
        """Any name that `model` takes, as OpenAI's API gives it."""
        check_served(name, supervisor.settings)
        return models.data[0].model_copy(update={"id": name})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Health:
        """The coordinator lives."""
        return Health()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", responses=_problems(Problem, 503))
    async def ready() -> Ready:
        """A worker answers. The body is its ready line."""
        return _worker(supervisor)

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    schema = app.openapi()
    schema["components"]["schemas"] |= components
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return app

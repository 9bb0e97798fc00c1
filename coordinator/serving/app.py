"""The HTTP app: the routes to the models from their table, and those about the service."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ...protocol.errors import StartupError
from ...protocol.link.frames import error_of
from ...protocol.replies import Ready, Record
from ..supervision.description import describing
from ..supervision.supervisor import Supervisor
from .bodies import Bodies, Exchange
from .callers import gated, unless_caller_leaves
from .completions import Generations
from .failures import Failure, OpenAIProblem, Problem, ProblemShape
from .generation import GenerationBody
from .metrics import Metrics
from .models import Models, OpenAIModel, is_served, unknown
from .routes import MODELS, ROUTES, Route, problem_shape

CALLER_LEFT = 499


class Health(Record):
    alive: bool = True


class _Provenance:
    """The digest of what the present worker has loaded. The files may have been replaced before a restart."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._pid = supervisor, 0
        self.digest: str | None = None

    async def update(self, worker: Ready) -> None:
        if worker.pid != self._pid:
            self._pid, self._hashing = worker.pid, asyncio.create_task(self._hash(worker))
        if not self._hashing.done():
            await asyncio.shield(self._hashing)

    async def _hash(self, worker: Ready) -> None:
        supervisor, self.digest = self._supervisor, None
        again = supervisor.restarts and asyncio.to_thread(describing(supervisor.settings), worker)
        try:
            self.digest = (await (again or supervisor.describe())).provenance.digest
        except (StartupError, OSError) as error:
            logging.warning("responses lack x-duoscore-provenance: %s", error)


def create_app(supervisor: Supervisor, metrics: Metrics, keys: Sequence[str]) -> ASGIApp:
    app, bodies = _described(supervisor, metrics, keys), Bodies(supervisor.settings)
    provenance = _Provenance(supervisor)

    async def answer(route: Route, exchange: Exchange, send: Send) -> None:
        call = await exchange.parse(await exchange.receive(), route.body.read)
        await provenance.update(_worker(supervisor))
        if isinstance(call.body, GenerationBody):
            return await Generations(call, exchange, supervisor.backlog, metrics, route.front).respond(send)
        reply = supervisor.backlog.submit(call.lines[0], call.steering, caller=exchange.caller)
        line = await unless_caller_leaves(metrics.track(route.front, reply), exchange.request.receive)
        if error := error_of(line):
            raise Failure.of(error)
        if supervisor.worker:  # The request may have been tried again on a new one.
            await provenance.update(supervisor.worker)
        await exchange.respond([line], lambda: call.body.response(line), send)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """The models' routes go past FastAPI, whose reader has no size limit and lets NaN through."""
        if not (scope["method"] == "POST" and (route := ROUTES.get(scope["path"]))):
            return await app(scope, receive, send)
        try:
            with Exchange(bodies, Request(scope, receive), scope["caller"]) as exchange:
                return await answer(route, exchange, send)
        except Failure as failure:
            response = failure.response(route.body.PROBLEM)
        except ClientDisconnect:
            response = Response(status_code=CALLER_LEFT)
        except TimeoutError:
            return  # The caller has stopped reading, and the server hangs up.
        await response(scope, receive, send)

    return gated(dispatch, metrics, keys, lambda: provenance.digest)


def _worker(supervisor: Supervisor) -> Ready:
    if not supervisor.worker or supervisor.backlog.refusal:
        raise Failure(503, str(supervisor.backlog.refusal or "the worker is loading"), "not_ready")
    return supervisor.worker


def _problems(shape: ProblemShape, *statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": shape} for status in statuses}


def _described(supervisor: Supervisor, metrics: Metrics, keys: Sequence[str]) -> FastAPI:
    """Serves the routes about the service, and the schema of all routes."""
    app, models = FastAPI(title="duoscore", version="1", redoc_url=None), Models.of(supervisor.settings)
    guarded, components = {"security": [{"key": []}]} if keys else {}, {}

    for path, route in ROUTES.items():
        schema, more = route.body.openapi()
        components |= more
        wrong_request = 422 if route.body.PROBLEM is Problem else 404
        responses = _problems(route.body.PROBLEM, 400, 401, wrong_request, 408, 413, 415, 429, 503, 504)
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
        if not is_served(name, supervisor.settings):
            raise Failure(404, unknown(name), "model_not_found")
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
